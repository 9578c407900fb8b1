"""The layering, the manual's coverage of public names, and the wheel."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rlplug
import rlplug.kit
from rlplug.plugins.registry import installed
from rlplug.recipe.files import bundled_recipes

ROOT = Path(__file__).parents[1]
HOST = sorted(ROOT.glob("src/rlplug/**/*.py"))
PLUGINS = sorted([*ROOT.glob("plugins/rlplug_*/**/*.py"), *ROOT.glob("plugins/standalone/*/src/**/*.py")])
DOCUMENTED = set(re.findall(r"`([\w.]+)", (ROOT / "docs/plugins.md").read_text(encoding="utf-8")))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def test_the_host_imports_no_plugin_and_names_none():
    assert [path.name for path in HOST for module, _ in imports(path) if module.startswith("rlplug_")] == []
    names = [entry.plugin.name for entry in installed().of_kind("algorithm")]
    # In backticks, `rollout` is TorchRL's method.
    pattern = re.compile(
        rf"(?<!`(?=rollout`))\b({'|'.join(names)}|atari|cartpole|acrobot|pong)\b", re.IGNORECASE
    )
    assert [path.name for path in HOST if pattern.search(path.read_text(encoding="utf-8"))] == []


def test_plugins_import_only_documented_names():
    public = {"rlplug": rlplug.__all__, "rlplug.kit": rlplug.kit.__all__}
    assert PLUGINS
    for path in PLUGINS:
        own = next(part for part in path.relative_to(ROOT).parts if part.startswith("rlplug_"))
        for module, name in imports(path):
            if module and module.startswith("rlplug") and module.partition(".")[0] != own:
                assert name in public.get(module, ()) or f"{module}.{name}" in DOCUMENTED, (
                    path,
                    module,
                    name,
                )


def test_every_public_name_is_documented():
    assert {*rlplug.__all__, *rlplug.kit.__all__} - {
        name.removeprefix("rlplug.") for name in DOCUMENTED
    } == set()


@pytest.mark.parametrize("entry", installed().entries, ids=lambda entry: entry.plugin.name)
def test_every_setting_has_a_line_of_help(entry):
    assert [key for key, field in entry.plugin.settings.model_fields.items() if not field.description] == []


@pytest.mark.slow
def test_the_wheel_runs_its_own_recipes_from_any_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", "dist", ROOT], check=True, capture_output=True
    )
    twine = [sys.executable, "-m", "twine", "check", "--strict", *Path("dist").iterdir()]
    assert subprocess.run(twine, capture_output=True, text=True).stdout.count("PASSED") == 2
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    assert len(list(Path("site/rlplug/bundled_recipes").rglob("*.toml"))) == len(bundled_recipes())
    code = (
        "import rlplug, rlplug_runners; print(rlplug.__file__, rlplug_runners.__file__);"
        "print(rlplug.run('recipes/a3c.toml', {'run.steps': 200}, quiet=True).summary['status'])"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.stdout.count(str(tmp_path / "site")), done.stdout.split()[-1:]) == (2, ["finished"]), (
        done.stderr
    )
