"""Arguments that the host's commands and those of plugins have in common."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Checkpoint(StrEnum):
    best = "best"
    latest = "latest"


SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as run.steps=1e6."),
]
PluginOption = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE.py", help="Load plugins from a file.")
]
TrustOption = Annotated[
    bool, typer.Option("--trust", help="Let someone else's run import the code that it names or holds.")
]
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
CheckpointOption = Annotated[Checkpoint | None, typer.Option(case_sensitive=False, help="Default: best.")]
