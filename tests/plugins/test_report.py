"""Statistics, grouping and flags on run folders that are written by hand, and the findings on real runs."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from scipy import stats

import rlplug
from rlplug_report.command import report
from rlplug_report.comparison import Comparison
from rlplug_report.runs import Run, find_runs
from rlplug_report.statistics import estimate


def fake(name, score, seed=0, task="CartPole-v1", steps=100, status="finished", percent=None, **changes):
    tables = {
        "algorithm": {"name": "dqn", "lr": 0.1},
        "env": {"id": task},
        "run": {"seed": seed, "steps": steps},
    }
    for key, value in changes.items():
        tables.setdefault(key.partition("__")[0], {})[key.partition("__")[2]] = value
    (folder := Path("runs", name)).mkdir(parents=True)
    (folder / "recipe.toml").write_text(tomli_w.dumps(tables))
    (folder / "metrics.csv").write_text(
        f"steps,seconds,episode_return,eval_return\n1,1,0,\n{steps},2,{score},{score}\n"
    )
    summary = {"status": status, "eval_return_mean": score, "eval_human_normalized_percent": percent}
    if status:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def compare():
    return Comparison([Run(path, None) for path in find_runs([Path("runs")])], None)


def test_the_interquartile_mean_and_its_interval_agree_with_scipy():
    tasks = np.random.default_rng(0).normal([[0], [3]], 1, (2, 20))
    found = estimate(tasks)

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    interval = stats.bootstrap(tasks, pooled, method="percentile", rng=0).confidence_interval
    assert found.value == pytest.approx(stats.trim_mean(tasks.ravel(), 0.25))
    assert found[1:] == pytest.approx(tuple(interval), abs=0.04)
    assert estimate([[1.0] * 2, [5.0] * 30]) == pytest.approx((3, 3, 3))  # whatever their counts of seeds
    assert estimate([[7.0]]) == (7, None, None)


def test_runs_are_grouped_by_what_differs_within_a_task():
    for index, (task, lr, seed) in enumerate(np.ndindex(2, 2, 2)):
        other = {"algorithm__gamma": task / 2, "run__threads": seed + 1, "run__horizon": lr + 1}
        fake(str(index), 10 * lr + seed, seed, f"Task{task}", algorithm__lr=lr, **other)
    comparison = compare()
    cells = [(cell.task, cell.group, cell.estimate.value, cell.flags) for cell in comparison.cells]
    assert cells == [(f"Task{task}", f"lr = {lr}", 10 * lr + 0.5, []) for task in (0, 1) for lr in (0, 1)]
    assert comparison.overall["lr = 1"].value == pytest.approx(100 * 10.5 / 11)


def test_settings_that_are_tuned_for_each_task_and_algorithm_make_no_groups():
    for index, (task, name) in enumerate(np.ndindex(2, 2)):
        fake(str(index), name, task=f"Task{task}", algorithm__name="ab"[name], algorithm__lr=index)
    assert {label: it.value for label, it in compare().overall.items()} == {"a": 0, "b": 100}


def test_failed_short_unfinished_and_mixed_runs_are_flagged():
    fake("whole", 1), fake("failed", 99, 1, status="failed"), fake("short", 1, 2, steps=50)
    (
        fake("reached", 1, 3, steps=50, run__target_return=1),
        fake("greedy", 1, 3, evaluation__deterministic=True),
    )
    with (fake("training", 1, 5, status=None) / "metrics.csv").open("a") as file:
        file.write("200,3,5,1234")
    (cell,) = compare().cells
    assert cell.scores == [1] * 5
    expected = ["1 failed", "1 unfinished", "1 short", "1 with a repeated seed"]
    assert cell.flags == [*expected, "mixed protocol (evaluation.deterministic)"]


def test_atari_is_shown_beside_the_papers_on_the_same_games():
    fake("a", 0, task="ALE/Pong-v5", percent=10), fake("b", 0, task="BreakoutNoFrameskip-v4", percent=50)
    rows = {name: rest for name, *rest in compare().human_normalised}
    nature = (18.9 + 20.7) / (14.6 + 20.7) * 50 + (401.2 - 1.7) / (30.5 - 1.7) * 50
    assert rows["dqn"] == [2, 30, 30] and rows["DQN (Mnih 2015)"] == pytest.approx(
        [2, nature, nature], abs=0.1
    )


def test_every_output_is_written_and_users_text_stays_text():
    hostile = '=<script>"$\\frac{$"</script>'
    fake("a", 1, task=hostile, env__wrappers="_x"), fake("b", 2, task=hostile, env__wrappers=hostile)
    fake("c", 2, task=hostile, trainer__logger="secret")
    report([Path("runs")], [Path(f"out.{kind}") for kind in ("html", "PNG", "svg", "csv")])
    page = Path("out.html").read_text()
    assert "<script" not in page + Path("out.svg").read_text() and "&lt;script&gt;" in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0] and "secret" not in page
    assert Path("out.PNG").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["task"] for row in rows] == [f"'{hostile}"] * 3


def test_a_folder_as_a_spreadsheet_saved_it_reads_the_same_and_a_broken_one_is_left_out(capsys):
    path = fake("a", 3) / "metrics.csv"
    clean = rlplug.RunRecord(path.parent).metrics
    path.write_bytes(path.read_text().strip().replace("\n", "\r\n").encode("utf-8-sig"))
    assert rlplug.RunRecord(path.parent).metrics == clean
    (fake("b", 3) / "metrics.csv").write_text("steps\nmany\n")
    Path("report.html").write_text("mine")
    with pytest.raises(rlplug.UserError, match="not an earlier report"):
        report([Path("runs")], page=Path("report.html"))
    assert "left out" in capsys.readouterr().err and Path("report.html").read_text() == "mine"


def test_the_runs_of_every_format_are_reported(shell):
    shutil.copytree(Path(__file__).parents[1] / "formats", "old")
    assert shell("report old").stdout.count("CartPole-v1") >= 3 and Path("report.html").exists()


def test_what_a_sweep_varies_makes_groups_and_a_metric_keeps_its_capitals(capsys):
    folders = [fake(name, 0, evaluation__max_steps=score) for name, score in (("a", 111), ("b", 222))]
    for folder, score in zip(folders, (333, 444), strict=True):
        (folder / "metrics.csv").write_text(f"steps,seconds,info_Distance\n100,1,{score}\n")
    report(folders, metric="info_distance", varied=["evaluation.max_steps"])
    rows = capsys.readouterr().out.splitlines()
    assert [sum(a in row and b in row for row in rows) > 0 for a, b in (("111", "333"), ("222", "444"))] == [
        True
    ] * 2


def test_the_evaluated_return_and_the_random_policy_are_drawn_beside_the_training_return(train):
    run = train(evaluation__period=200)
    report([run.path], [Path("curves.svg")])
    figure = Path("curves.svg").read_text()
    assert "training and evaluated return" in figure and "random policy" in figure
