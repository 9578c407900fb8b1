"""Every recipe that ships is run for a few steps, and then continued."""

from fnmatch import fnmatchcase

import pytest

import rlplug
from rlplug.recipe.files import bundled_recipes

TOO_LARGE = ("games/alphazero-go-19x19-paper",)
SHORT = {"run.target_return": None, "run.compile": "off", "run.horizon": 10**6, "trainer.accelerator": "cpu"}
SHORT |= {"evaluation.episodes": 1, "evaluation.max_steps": 2, "trainer.precision": "32-true"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(bundled_recipes().keys() - {*TOO_LARGE}))
def test_a_bundled_recipe_resumes_and_logs_only_what_its_plugins_list(name):
    tables = rlplug.read_recipe(name)
    if any(it in tables["env"]["id"] for it in ("LunarLander", "Hopper", "Walker", "Cheetah")):
        pytest.importorskip("Box2D" if "Lunar" in tables["env"]["id"] else "mujoco")
    small = {"runner.workers": 1} if "workers" in tables.get("runner", {}) else {}
    small |= {"buffer.capacity": 2000} if "capacity" in tables.get("buffer", {}) else {}
    small |= {"env.num_envs": 2} if "num_envs" in tables["env"] else {}
    changes = SHORT | small | {"run.steps": 2}
    first = rlplug.run(name, changes, out="run", quiet=True).summary
    second = rlplug.run(name, changes | {"run.steps": first["steps"] + 1}, out="run", resume=True, quiet=True)
    assert second.summary["steps"] > first["steps"] or first["ended_by"] == "convergence"
    listed = rlplug.check(name, changes).metrics
    assert [
        it for row in second.metrics for it in row if not any(fnmatchcase(it, own) for own in listed)
    ] == []
