from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from rlplug import (
    CheckpointOption,
    PluginOption,
    RunArgument,
    TrustOption,
    UserError,
    load,
    require_output,
    say,
)


def export(
    run: RunArgument,
    out: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Ending in .onnx or .pt2. Default: RUN/policy.onnx and RUN/policy.pt2."
        ),
    ] = None,
    checkpoint: CheckpointOption = None,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Write a policy, from raw observations to the actions that env.step takes, for use without rlplug."""
    paths = out or [Path(run, "policy.onnx"), Path(run, "policy.pt2")]
    for path in paths if out or run.is_dir() else ():
        require_output("--out", path, (".onnx", ".pt2"))
    if any(path.suffix.lower() == ".onnx" for path in paths) and not find_spec("onnxscript"):
        raise UserError(
            "ONNX needs the onnx extra. Run: pip install onnx onnxscript. Or pass --out FILE.pt2."
        )
    which: Any = checkpoint
    agent = load(run, which, plugins=files or [], trust=trust)
    from rlplug_export.program import Exported

    for name, policy in (agent.groups or {"": agent}).items():
        exported = Exported(policy)
        for path in (it.with_stem(f"{it.stem}-{name}") if len(agent.groups) > 1 else it for it in paths):
            with TemporaryDirectory(dir=path.parent) as folder:
                exported.save(unfinished := Path(folder, f"policy{path.suffix.lower()}"))
                unfinished.replace(path)
            say(f"Wrote {path}")
        say(exported.describe())
