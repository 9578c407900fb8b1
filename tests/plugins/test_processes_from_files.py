"""A user's CSV files, and planning without a discount."""

import random
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rlplug
from rlplug import UserError

HEADER = "state,action,next_state,probability,reward"
ROWS = ["café,work,café,0.75,2.5", "café,work,tired,0.25,2.5", "café,nap,café,1,0.5"]
ROWS += ["tired,work,tired,0.5,1", "tired,work,ill,0.5,-20", "tired,rest,café,1,0"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


def plan(text=None, name="value-iteration", env=None, steps=100_000, **algorithm):
    if text is not None:
        Path("mine.csv").write_bytes(text.encode())
    env = {"id": "mine.csv", "max_episode_steps": 30} | (env or {})
    return rlplug.run(
        {"algorithm": {"name": name, **algorithm}, "env": env, "run": {"steps": steps}}, quiet=True
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\ufeffMy day, in numbers\r\n,,,,\r\n" + CLEAN.replace("\n", "\r\n\r\n").replace("state,", "State ,"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("0.25", "25 %").replace("-20", "\u221220"),
        unicodedata.normalize("NFD", "\n".join([HEADER, *ROWS[:3]])) + "\n" + "\n".join(ROWS[3:]),
    ],
)
def test_a_file_as_people_save_it_gives_the_values_of_a_clean_one(text):
    values = [(plan(it, gamma=0.5).path / "values.csv").read_text() for it in (CLEAN, text)]
    assert values[0] == values[1]


@pytest.mark.parametrize("name", ["value-iteration", "q-learning", "uct"])
def test_a_saved_agent_scores_as_before_when_the_rows_are_shuffled(name):
    run = plan(CLEAN, name, steps=2000, gamma=0.5)
    for seed in range(3):
        Path("mine.csv").write_text("\n".join([HEADER, *random.Random(seed).sample(ROWS, len(ROWS))]))
        assert rlplug.evaluate(run.path)["returns"] == run.summary["eval_returns"]
    agent = rlplug.load(run.path)
    assert agent.spaces.action_names[agent.act("tired")] == "rest"
    Path("mine.csv").write_text(CLEAN.replace("rest", "sleep"))
    with pytest.raises(UserError, match="lacks the action 'rest'; it has the new action 'sleep'"):
        rlplug.evaluate(run.path)


def test_a_base_policy_is_bound_by_name():
    base = str(plan(CLEAN, gamma=0.5).path)
    backwards = "\n".join([HEADER, *ROWS[::-1]])
    agent = plan(backwards, "rollout", steps=1, gamma=0.5, base_policy=base, rollouts=1, horizon=40).agent
    assert agent.spaces.state_names[0] == "tired"
    assert 1 < agent.value("tired") < 2.5  # resting, and then working until tired again


def test_a_policy_file_is_obeyed_or_refused():
    written = (plan(CLEAN, gamma=0.5).path / "policy.csv").read_text()
    for text, cause in (
        (written.replace("café,work", "café,nap"), r"row 2: the action is 'nap', and the p\(...\) columns"),
        ("state,p(work),p(rest)\ncafé,0.1,0.9\ntired,0,1", "action 'rest' in state 'café', which does not"),
    ):
        Path("policy.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            plan(name="policy-evaluation", policy="policy.csv")
    Path("policy.csv").write_text(written.replace("café,work,1.0,0.0,0.0", "café,nap,,,"))
    assert plan(name="policy-evaluation", policy="policy.csv", gamma=0.5).agent.value(0) == pytest.approx(1)


def test_a_run_keeps_a_file_of_the_users_that_has_the_name_of_one_of_its_own():
    Path("policy.csv").write_text("mine")
    rlplug.run("value-iteration", {"env.id": "FrozenLake-v1"}, out=".", quiet=True)
    assert Path("policy.csv").read_text() == "mine"
    assert Path("trained-policy.csv").read_text().startswith("state,action")


def test_a_planner_that_is_cut_short_says_so_and_goes_on(capsys):
    run = rlplug.run("value-iteration", {"run.steps": 5})
    assert (run.summary["status"], run.summary["ended_by"]) == ("unconverged", "run.steps")
    assert "It has not converged" in capsys.readouterr().out
    summary = rlplug.resume(run.path, {"run.steps": 10_000}, quiet=True).summary
    assert (summary["status"], summary["ended_by"]) == ("finished", "convergence")


@pytest.mark.parametrize("name", ["value-iteration", "policy-iteration", "q-learning"])
@pytest.mark.parametrize("desc", [["SFFF", "FHFH", "FFFH", "HFFG"], ["SFF", "FFF", "FFG"]])
def test_without_a_discount_ties_do_not_go_round_in_circles(name, desc):
    env = {"id": "FrozenLake-v1", "kwargs": {"is_slippery": False, "desc": desc}}
    run = plan(None, name, env, gamma=1)
    assert (run.agent.value(0), run.summary["eval_return_mean"]) == pytest.approx((1, 1))
    ElementTree.parse(run.path / "values.svg")


def test_without_a_discount_a_cost_cannot_be_put_off_for_ever():
    run = plan(f"{HEADER}\na,wait,a,1,0\na,borrow,b,1,3\nb,repay,end,1,-2", gamma=1)
    assert (run.agent.value(0), run.summary["eval_return_mean"]) == (1, 1)


@pytest.mark.parametrize("name", ["value-iteration", "policy-evaluation"])
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a,go,b,1,3\nb,go,a,1,-1", "rewards never end"),
        ("a,go,a,0.5,0\na,go,b,0.5,0\nb,go,b,1,-1", "costs never end"),
        ("a,go,b,1,1\nb,go,a,1,-1", "up and down"),
    ],
)
def test_values_without_a_limit_are_refused(name, rows, cause):
    with pytest.raises(UserError, match=f"algorithm.gamma: is 1.*{cause}"):
        plan(f"{HEADER}\n{rows}", name, gamma=1)
