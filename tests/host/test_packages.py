"""From an idea to a package."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import jsonschema
import pytest

import rlplug
from rlplug.recipe.files import bundled_recipes

ROOT = Path(__file__).parents[2]
KINDS = ["algorithm", "buffer", "environment", "game", "network"]


def python(*arguments, env=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def venv(tmp_path):
    """A real environment to install into, which also sees this one's packages. Runs its Python."""
    python("-m", "venv", "--without-pip", "venv")
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    (site / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    program = Path(sysconfig.get_path("scripts", vars={"base": tmp_path / "venv"}), "python")

    def call(line, *more):
        options = {"capture_output": True, "text": True, "env": os.environ | {"PIP_NO_INDEX": "1"}}
        done = subprocess.run([program, "-m", *line.split(), *more], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.mark.slow
def test_new_packages_install_conform_and_learn(shell, venv):
    folders = [f"./rlplug-my-{kind}" for kind in KINDS]
    for kind in KINDS:
        shell(f"new {kind} My_{kind}")
    assert len(Path(folders[0], "src/rlplug_my_algorithm/algorithm.py").read_text().splitlines()) < 60
    venv("pip install --no-build-isolation --no-deps", *folders)
    listed = {(it["kind"], it["name"]) for it in json.loads(venv("rlplug plugins --json"))["plugins"]}
    assert {(kind.replace("game", "environment"), f"my-{kind}") for kind in KINDS} <= listed
    assert "10 passed" in venv("pytest --import-mode=importlib -q -c", os.devnull, "--rootdir=.", *folders)
    venv("ruff check", *folders)


@pytest.mark.parametrize(
    ("name", "expected"), [("ppo", "already named"), ("9lives", "cannot name"), ("kept", "exists")]
)
def test_new_overwrites_nothing_and_takes_only_usable_names(shell, name, expected):
    Path("rlplug-kept").mkdir()
    Path("rlplug-kept/work").touch()
    assert expected in shell(f"new algorithm {name}", code=2).stderr
    assert [path.name for path in Path().glob("rlplug-*/*")] == ["work"]


@pytest.mark.slow
def test_pqn_is_built_installed_trained_and_uninstalled(venv):
    package = ROOT / "plugins/standalone/rlplug-pqn"
    python("-m", "build", "--no-isolation", "--wheel", "-o", "dist", package)
    venv("pip install --no-deps", *Path("dist").glob("*.whl"))
    assert "2 passed" in venv("pytest -q -p no:cacheprovider -c", os.devnull, package / "tests")
    venv("pip uninstall --yes rlplug-pqn")
    assert "pqn" not in venv("rlplug plugins") + venv("rlplug recipes")


@pytest.mark.slow
def test_the_tutorial_runs_as_written(shell):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    idea, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("my_idea.py").write_text(idea)
    first, *lines = re.findall(r"^rlplug (.*--plugin.*|eval .*?)(?: +#.*)?$", page, re.MULTILINE)
    assert "conforms" in shell(first).stdout
    for line in lines:
        assert "Evaluated return" in shell(line).stdout
    assert float(python("-c", script).split()[-1]) > 50


@pytest.mark.slow
def test_a_record_from_a_script_reaches_workers_and_is_needed_again_to_load():
    from rlplug_actor_critic import ActorCriticSettings
    from rlplug_actor_critic.algorithm import ActorCritic

    class LoudSettings(ActorCriticSettings):
        volume: float = 3

    class Loud(ActorCritic):
        def learn(self, batch, learner):
            learner.log(f"volume_{self.setup.team.index}", self.settings.volume)

    defaults = {"network": {}, "runner": {"name": "hogwild", "workers": 2}}
    record = rlplug.AlgorithmPlugin(
        name="loud",
        summary="",
        settings=LoudSettings,
        implementation=Loud,
        actions=("discrete",),
        defaults=defaults,
    )
    tables = {
        "algorithm": {"name": "loud"},
        "env": {"id": "CartPole-v1"},
        "run": {"steps": 3000, "log_period": 3000},
    }
    run = rlplug.run(tables, plugins=[record], quiet=True)
    assert run.metrics[-1]["volume_1"] == 3
    with pytest.raises(rlplug.UserError, match="No algorithm is named 'loud'"):
        rlplug.load(run.path)
    assert rlplug.load(run.path, plugins=[record]).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("idea.py", "\n1 / 0", "idea.py, line 2: .*ZeroDivisionError"),
        ("empty.py", "", "registers no plugin"),
        ("json.py", "", "Rename"),
    ],
)
def test_a_bad_plugin_file_is_explained(name, source, expected):
    Path(name).write_text(source)
    with pytest.raises(rlplug.UserError, match=expected):
        rlplug.run("a2c", plugins=[name])


def test_the_schema_takes_every_bundled_recipe_and_no_misspelt_key(shell):
    validator = jsonschema.Draft7Validator(schema := json.loads(shell("describe --schema").stdout))
    validator.check_schema(schema)
    for ((path, _),) in bundled_recipes().values():
        validator.validate(tomllib.loads(path.read_text(encoding="utf-8")))
    for wrong in ({"algorithm": {"name": "a2c", "epochs": 3}}, {"run": {"stepz": 1}}, {"run": {"steps": -1}}):
        assert not validator.is_valid(wrong)


def test_the_settings_page_is_current(shell):
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == shell("describe").stdout, "make docs"
