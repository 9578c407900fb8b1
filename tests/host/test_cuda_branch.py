"""The code that a GPU run takes, on the CPU. To rlplug, "cpu:0" is a device like any that is not "cpu"."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlplug
from rlplug.gradient import update
from rlplug.plugins.registry import installed
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_compilers import cuda_graph
from varied_recipes import ALGORITHMS, BOTH

ELSEWHERE = rlplug.Team(device="cpu:0")


class Kernels(TorchDispatchMode):
    """As a CUDA graph does, it repeats the operations of one call on the very same tensors."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        for argument, given in zip(operation._schema.arguments, args, strict=False):
            if argument.is_write:
                self.overwritten += [(it, it.clone()) for it in tree_leaves(given)]
        self.calls.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self):
        Kernels.replays += 1
        for operation, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record_kernels(call):
    with torch.random.fork_rng([]), Kernels() as kernels:
        outputs = call()
    with torch.no_grad():
        for tensor, before in reversed(kernels.overwritten):  # capturing runs nothing
            tensor.copy_(before)
        for output in outputs:
            output.fill_(7)
    return kernels.replay, outputs


@pytest.fixture(autouse=True)
def _as_on_cuda(monkeypatch):
    monkeypatch.setattr(cuda_graph, "record_kernels", record_kernels)
    monkeypatch.setattr(cuda_graph, "is_all_on_cuda", lambda recording: True)
    monkeypatch.setattr(update, "has_pinned_transfers", lambda device: True)
    monkeypatch.setattr(Kernels, "replays", 0)


def trained(setup, steps):
    with closing(setup.make_learner(ELSEWHERE)) as learner:
        learner.advance(0, steps)
        return {key: it.clone() for key, it in learner.agent_state().items() if torch.is_tensor(it)}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_replayed_graphs_give_the_weights_of_plain_pytorch(make_setup, varied, name, capsys):
    plain, replayed = (trained(make_setup(**varied(name), run__compile=it), 160) for it in ("off", "trace"))
    torch.testing.assert_close(replayed, plain, rtol=0, atol=1e-6)
    assert Kernels.replays > 40
    assert capsys.readouterr().err == ""


def test_self_play_gives_the_weights_of_plain_pytorch():
    changes = {
        "algorithm": {"simulations": 8, "batch_size": 16},
        "network": {"blocks": 1, "filters": 4, "batch_norm": True},
        "env.num_envs": 20,
        "trainer.accelerator": "cpu",
    }
    plain, replayed = (
        trained(prepare(read_draft("alphazero", changes | {"run.compile": it})).setup, 400)
        for it in ("off", "trace")
    )
    torch.testing.assert_close(replayed, plain, rtol=0, atol=1e-6)
    assert Kernels.replays > 100


@pytest.mark.parametrize("name", ["a2c", "sac"])
def test_an_agent_on_a_device_acts_as_on_the_cpu(make_setup, varied, name):
    setup = make_setup(**varied(name))
    here, there = (
        setup.recipe.algorithm.load().make_agent(replace(setup, team=it)) for it in (rlplug.Team(), ELSEWHERE)
    )
    there.load_state_dict(here.state_dict())
    BOTH.seed(0)
    for observation in [BOTH.sample() for _ in range(6)]:
        assert there.value(observation) == pytest.approx(here.value(observation))
        np.testing.assert_allclose(there.act(observation), here.act(observation), atol=1e-6)


def test_a_graph_that_cannot_be_captured_runs_its_kernels_one_by_one(make_setup, monkeypatch, capsys):
    def fail(call):
        raise RuntimeError("not permitted\nand more")

    plain = trained(make_setup(run__compile="off"), 400)
    monkeypatch.setattr(cuda_graph, "record_kernels", fail)
    torch.testing.assert_close(trained(make_setup(run__compile="trace"), 400), plain)
    assert set(capsys.readouterr().err.splitlines()) == {
        "A CUDA graph failed, so its kernels start one by one: not permitted"
    }


def test_a_compiler_that_fails_at_its_first_call_is_passed_over(make_setup, monkeypatch, capsys):
    def lazily(*_, **__):
        def call(*inputs):
            raise RuntimeError("Python.h: No such file or directory")

        return call

    if not any(it.name == "inductor" for it in installed().compilers("native")):
        pytest.skip("needs a C++ compiler")
    plain = trained(make_setup(run__compile="off"), 400)
    monkeypatch.setattr("rlplug_compilers.inductor.is_all_on_cuda", lambda recording: True)
    monkeypatch.setattr(torch, "compile", lazily)
    torch.testing.assert_close(trained(make_setup(run__compile="native"), 400), plain)
    assert "'inductor' is passed over for the loss: Python.h" in capsys.readouterr().err
