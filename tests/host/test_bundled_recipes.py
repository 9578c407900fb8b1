"""Every recipe that ships is run for a few steps, and then continued."""

from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import rlplug
from rlplug.recipe.files import bundled_recipes

TOO_LARGE = ("games/alphazero-go-19x19-paper",)
NEEDS = {"LunarLander": "Box2D", "MiniGrid": "minigrid", "Panda": "panda_gym"}
NEEDS |= dict.fromkeys(("Hopper", "Walker", "Cheetah"), "mujoco")
SHORT = {
    "evaluation.target": None,
    "run.target_return": None,
    "run.compile": "off",
    "run.horizon": 10**6,
    "trainer.accelerator": "cpu",
}
SHORT |= {
    "evaluation.episodes": 1,
    "evaluation.max_steps": 2,
    "run.threads": 1,
    "trainer.precision": "32-true",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(bundled_recipes().keys() - {*TOO_LARGE}))
def test_a_bundled_recipe_resumes_and_logs_only_what_its_plugins_list(name):
    tables = rlplug.read_recipe(name)
    env = tables.get("env", {"id": ""})
    for word, package in NEEDS.items():
        if word in env["id"]:
            pytest.importorskip(package)
    small = {"runner.workers": 1} if "workers" in tables.get("runner", {}) else {}
    small |= {"buffer.capacity": 2000} if "capacity" in tables.get("buffer", {}) else {}
    small |= {"env.num_envs": 2} if "num_envs" in env else {}
    small |= {"algorithm.iterations": 2} if name == "fitted-q" else {}
    if "env" not in tables:
        Path("log.csv").write_text(
            "obs_0,action,reward\n" + "".join(f"{it},{it / 7},1\n" for it in range(20))
        )
        small |= {"data.path": "log.csv"}
    changes = SHORT | small | {"run.steps": 2}
    first = rlplug.run(name, changes, out="run", quiet=True).summary
    second = rlplug.run(name, changes | {"run.steps": first["steps"] + 1}, out="run", resume=True, quiet=True)
    assert second.summary["steps"] > first["steps"] or first["ended_by"] == "convergence"
    listed = rlplug.check(name, changes).metrics
    assert [
        it for row in second.metrics for it in row if not any(fnmatchcase(it, own) for own in listed)
    ] == []
