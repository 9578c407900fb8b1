import os
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium import spaces
from hypothesis import settings

import rlplug
import tiny_envs
from rlplug.gradient.actor import collector_task
from rlplug.gradient.recording.function import Options, Part
from rlplug.plugins.registry import installed
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_collectors.vector import VectorCollector
from varied_recipes import ALGORITHMS, BOTH

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

TESTS = Path(__file__).parent
BASE = {"algorithm": {"name": "a2c"}, "env": {"id": "CartPole-v1"}, "run": {"steps": 400, "threads": 1}}
BASE["run"]["defaults"] = "plain"  # so that a test switches on just what it is about
QUICK = {"trainer.accelerator": "cpu", "evaluation.episodes": 2}


def dotted(changes):
    """Keyword arguments have a double underscore where recipe keys have a dot."""
    return QUICK | {key.replace("__", "."): value for key, value in changes.items()}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLPLUG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def train():
    """Runs a short A2C recipe, with changes, in this process."""
    return lambda **changes: rlplug.run(BASE, dotted(changes), quiet=True)


@pytest.fixture
def make_setup():
    return lambda **changes: prepare(read_draft(BASE, dotted(changes))).setup


@pytest.fixture
def make_learner(make_setup):
    with ExitStack() as stack:

        def make(team=None, **changes):
            return stack.enter_context(closing(make_setup(**changes).make_learner(team or rlplug.Team())))

        yield make


@pytest.fixture
def register(monkeypatch):
    """Registers an environment class, with keyword arguments, for one test. Gives its id."""
    numbers = count()

    def add(environment=tiny_envs.Aim, **kwargs):
        spec = gymnasium.envs.registration.EnvSpec(f"Temporary{next(numbers)}-v0", environment, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return add


@pytest.fixture
def gradients():
    """What one update's gradient is for each parameter, read from the optimiser's first average."""

    def of(learner, batch, objective=0):
        update = learner.updates[objective]
        learner.update(batch, objective)
        flat = update.state.mean / (1 - update.objective.settings.momentum)
        return [flat.as_strided(it.shape, it.stride(), it.storage_offset()) for it in update.objective.moved]

    return of


@pytest.fixture
def agent_of():
    """The agent of a learner, as it is now."""

    def make(learner):
        agent = type(learner.algorithm).make_agent(replace(learner.setup, team=rlplug.Team()))
        agent.load_state_dict(learner.agent_state())
        return agent

    return make


class Shell:
    """The installed command, in a process that can also see the packages that a test installs."""

    def __init__(self, site):
        self.site = site
        self.program = Path(sys.executable).with_name("rlplug")
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(TESTS)])}

    def install(self, package, source):
        """Lays out a distribution as pip would, with a real entry point."""
        module = package.replace("-", "_")
        metadata = self.site / f"{module}-1.2.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        (metadata / "entry_points.txt").write_text(f"[rlplug]\nplugin = {module}\n")
        (self.site / f"{module}.py").write_text(source)

    def start(self, line, *more, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [self.program, *line.split(), *more], env=self.environment, **pipes, **options
        )

    def __call__(self, line, *more, code=0):
        process = self.start(line, *more)
        stdout, stderr = process.communicate(timeout=240)
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(line, code, stdout, stderr)


@pytest.fixture
def shell(tmp_path, _in_a_scratch_folder):
    return Shell(tmp_path / "site")


@pytest.fixture
def derive():
    """A function as the compilers of a mode, or the one of a name, run it. It may not fall back."""

    def recorded(function, mode="trace", compiler=None, roots=()):
        said = []
        compilers = [it for it in installed().compilers(mode) if compiler in (None, it.name)]
        fast = Part("function", roots, Options(compilers, is_watched=False, say=said.append)).bind(function)

        def call(inputs):
            results = fast(inputs)
            assert said == []
            if compiler not in (None, fast.compiler or "none"):
                raise LookupError(f"not taken by {compiler}")
            return results

        return call

    return recorded


def make_collector(envs, policy, steps, seed=0, mode="off", kind=VectorCollector, **task):
    part = Part("policy", [policy], Options(installed().compilers(mode), builder=policy))
    collector = kind(None, collector_task(envs if isinstance(envs, list) else [envs], part, steps, **task))
    collector.restart(seed)
    return collector


@pytest.fixture
def collector_of():
    """A collector around any policy."""
    return make_collector


@pytest.fixture
def here(monkeypatch, request):
    """Lets a recipe name the test's own module as "here"."""
    monkeypatch.setitem(sys.modules, "here", request.module)


@pytest.fixture
def varied(register):
    """The changes for one of `varied_recipes.ALGORITHMS`."""

    def of(name):
        action_space = spaces.Box(-2, 2, (2,)) if name in ("sac", "td3") else spaces.MultiDiscrete([2, 3])
        return {
            "algorithm": {"name": name, "normalize_rewards": True, **ALGORITHMS[name]},
            "env": {
                "id": register(observation_space=BOTH, action_space=action_space, target=1),
                "num_envs": 4,
            },
            "network": {
                "name": "a3c-cnn",
                "hidden": [16],
                "normalize": True,
                "lstm": 4 * (name in ("a2c", "acer")),
            },
        }

    return of
