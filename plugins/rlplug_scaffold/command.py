import re
import shlex
from enum import StrEnum
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rlplug import UserError, plugin_names

TEMPLATES = Path(str(files("rlplug_scaffold.templates")))


class Kind(StrEnum):
    addon = "addon"
    algorithm = "algorithm"
    buffer = "buffer"
    environment = "environment"
    game = "game"
    network = "network"


def new(
    kind: Annotated[Kind, typer.Argument(case_sensitive=False)],
    name: Annotated[str, typer.Argument(help="What recipes will call it, such as my-idea.")],
    out: Annotated[Path | None, typer.Option(help="The new folder. Default: rlplug-NAME.")] = None,
) -> None:
    """Write a plugin package with a working implementation, a recipe and tests."""
    name = re.sub(r"[_\s]+", "-", name.strip().lower()).removeprefix("rlplug-")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 30 or name == "none":
        raise UserError(
            f"{name!r} cannot name a plugin. Use up to 30 letters, digits and hyphens, a letter first."
        )
    module, folder = f"rlplug_{name.replace('-', '_')}", out or Path(f"rlplug-{name}")
    if name in plugin_names() or find_spec(module):
        raise UserError(
            f"An installed plugin, package or recipe is already named {name!r}. Choose another name."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and nothing is overwritten. Choose another with --out.")

    source = TEMPLATES / kind
    targets = {path: Path("src", module, path.name) for path in source.glob("*.py")}
    targets[source / "recipe.toml"] = Path("src", module, "recipes", f"{name}.toml")
    targets |= {path: Path(path.stem.replace("test_", "tests/test_")) for path in TEMPLATES.glob("*.in")}
    targets |= {
        path: Path("tests", path.stem) for path in source.glob("test_*.in")
    }  # in the shared one's place
    words = {
        "new-name": name,
        "rlplug_new_name": module,
        "NewName": f"{name}-{kind}".title().replace("-", ""),
        "check_new_kind": f"check_{Kind.environment if kind is Kind.game else kind}",
        "new_kind": kind,
    }
    try:
        for path, target in targets.items():
            text = re.sub("|".join(words), lambda found: words[found[0]], path.read_text(encoding="utf-8"))
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / target).write_text(text, encoding="utf-8")
        (folder / "src" / module / "py.typed").touch()
    except OSError as error:
        raise UserError(f"Cannot write the package: {error}") from None
    where = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(f"Wrote {folder}. Its code is in src/{module}/{kind}.py. Next:\n")
    print(f"  pip install --editable {where}\n  rlplug run {name}\n  rlplug check --conformance {name}")
