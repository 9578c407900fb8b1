"""Lightning's own callbacks and loggers, named in a recipe."""

from pathlib import Path

import pytest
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
        ("EarlyStopping", "missing a required argument: 'monitor'"),
        ("pathlib:Path", "is no Callback"),
        ({"patience": 1}, "needs a name"),
        ({"name": "EarlyStopping", "monitor": "a", "mode": "up"}, "`mode` can be"),
    ],
)
def test_a_bad_callback_is_refused_before_the_run(train, named, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        train(trainer__callbacks=named)
    assert not Path("runs").exists()
