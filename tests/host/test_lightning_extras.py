"""Lightning's own callbacks and loggers, named in a recipe."""

import logging
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import rlplug


class Hoarder(Callback):
    def state_dict(self):
        return {"object": Path()}


def test_mlflow_gets_the_settings_and_every_row(train, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    store = Path("mlruns").resolve().as_uri()
    run = train(trainer__logger={"name": "MLFlowLogger", "experiment_name": "mine", "tracking_uri": store})
    client = MlflowClient(store)
    (logged,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (logged.info.status, logged.data.params["algorithm/name"]) == ("FINISHED", "a2c")
    history = client.get_metric_history(logged.info.run_id, "entropy")
    assert [(it.step, it.value) for it in history] == [(row["steps"], row["entropy"]) for row in run.metrics]


def test_callbacks_that_watch_a_metric_act_at_each_evaluation(train):
    watch = {"monitor": "eval_return", "mode": "max"}
    stop = {"name": "earlystopping", "patience": 2, "min_delta": 1000, **watch}
    named = [stop, {"name": "lightning.pytorch.callbacks.ModelCheckpoint", **watch}, "TQDMProgressBar"]
    run = train(algorithm__name="dqn", trainer__callbacks=named, evaluation__period=100, run__steps=10_000)
    assert run.summary["steps"] == 300
    (kept,) = run.path.glob("checkpoints/lightning/*.ckpt")
    assert train(algorithm__name="dqn", run__init_from=str(kept)).summary["status"] == "finished"
    assert (
        rlplug.resume(run.path, {"trainer.callbacks": [], "run.steps": 400}, quiet=True).summary["steps"]
        == 400
    )


def test_a_callbacks_odd_state_does_not_spoil_the_checkpoint(train, capsys, monkeypatch):
    Path("hoarding.py").write_text(Path(__file__).read_text().partition("def test")[0])
    run = train(trainer__callbacks="hoarding:Hoarder")
    assert "Hoarder is not saved" in capsys.readouterr().err
    assert rlplug.resume(run.path, {"run.steps": 480}, quiet=True).summary["steps"] == 480
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another").resolve()))
    assert rlplug.evaluate(run.path)["steps"] == 480
    with pytest.raises(rlplug.UserError, match="--trust"):
        rlplug.resume(run.path, {"run.steps": 600})


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ("EarlyStoping", "Did you mean 'EarlyStopping'"),
        ("EarlyStopping", "missing 1 required positional argument: 'monitor'"),
        ("pathlib:Path", "is no Callback"),
        ({"patience": 1}, "needs a name"),
        ({"name": "EarlyStopping", "monitor": "a", "mode": "up"}, "`mode` can be"),
    ],
)
def test_a_bad_callback_is_refused_before_the_run(train, named, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        train(trainer__callbacks=named)
    assert not Path("runs").exists()


def test_the_model_summary_counts_the_algorithms_parameters(train, make_learner, caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    train(trainer__callbacks="ModelSummary", network__hidden=[4])
    count = sum(it.numel() for it in make_learner(network__hidden=[4]).algorithm.parameters())
    assert re.search(rf"\b{count} +Trainable params", caplog.text)


@pytest.mark.parametrize(
    ("optimizer", "column"), [("adam", "lr-BuiltInOptimizer"), ("torch.optim:AdamW", "lr-AdamW")]
)
def test_the_learning_rate_monitor_sees_the_schedule(train, optimizer, column):
    falling = {"name": "a2c", "optimizer": optimizer, "lr": 0.01, "lr_schedule": "linear"}
    run = train(
        algorithm=falling, trainer__callbacks="LearningRateMonitor", run__steps=4000, run__log_period=400
    )
    assert [row[column] for row in run.metrics] == pytest.approx(
        [row["lr"] for row in run.metrics], abs=0.0011
    )


class Pruning(Callback):
    """Logs the gradient's norm at each step, and keeps the first layer's first unit at 0."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("seen_norm", torch.cat([it.grad.flatten() for it in module.parameters()]).norm())

    def on_train_batch_end(self, trainer, module, *_):
        first = next(module.parameters())
        assert first.grad.any()
        first.data[0] = 0


class Freezing(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        next(module.parameters()).grad.zero_()


class Slowing(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if module.steps == 200:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.0


def first_layer(path):
    return next(
        it for key, it in torch.load(path / "checkpoints/latest.ckpt")["agent"].items() if "weight" in key
    )


@pytest.mark.parametrize(
    "changes",
    [{}, {"algorithm__optimizer": "torch.optim:AdamW"}, {"runner": {"name": "hogwild", "workers": 2}}],
)
def test_a_callback_reads_gradients_and_changes_weights(train, here, changes):
    run = train(trainer__callbacks="here:Pruning", run__log_period=400, **changes)
    assert first_layer(run.path).any(1).tolist()[:3] == [False, True, True]
    if "runner" not in changes:
        assert run.metrics[0]["seen_norm"] == pytest.approx(run.metrics[0]["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:Adam"])
def test_a_callback_changes_gradients_and_learning_rates(train, here, make_learner, optimizer):
    run = train(trainer__callbacks="here:Freezing", algorithm__optimizer=optimizer)
    assert first_layer(run.path).equal(next(make_learner().algorithm.parameters()))
    path = train(trainer__callbacks="here:Slowing", algorithm__optimizer=optimizer, run__steps=200).path
    slowed = first_layer(path)
    assert first_layer(rlplug.resume(path, {"run.steps": 400}, quiet=True).path).equal(slowed)


def test_a_callback_that_could_reach_no_gradient_is_refused(train, here):
    with pytest.raises(rlplug.UserError, match="Freezing reads gradients"):
        train(trainer__callbacks="here:Freezing", algorithm__name="q-learning", env__id="FrozenLake-v1")
