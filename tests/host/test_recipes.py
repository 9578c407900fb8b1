import sys
import tomllib
from pathlib import Path

import pytest

import rlplug
from rlplug.plugins.registry import installed
from rlplug.recipe.files import bundled_recipes, parse_assignment
from rlplug.recipe.validation import read_draft, validate
from rlplug.training.job import prepare

CLEAN = (
    '[algorithm]\nname = "a2c"\noptimizer = "rmsprop"\n[env]\nid = "CartPole-v1"\n[run]\nsteps = 1000000\n'
)


def read(text, overrides=None, name="mine.toml"):
    Path(name).write_bytes(text.encode())
    return validate(read_draft(name, overrides, "--set"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("a2c", "A2C").replace("rmsprop", "RMSProp"),
        CLEAN.replace("[run]", "[Run]").replace("steps", "STEPS"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    assert read(text).tables() == read(CLEAN).tables()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("algorithm.gama", 0.9, "algorithm.gama: unknown key. Did you mean 'gamma'?"),
        ("algorithm.gamma", 1.5, "algorithm.gamma: should be less than or equal to 1, not 1.5"),
        ("algorithm.lr", "fast", "algorithm.lr: should be a valid number"),
        ("algorithm.lr", float("nan"), "algorithm.lr: should be a finite number"),
        (
            "algorithm.optimizer",
            "adma",
            "algorithm.optimizer: 'adma' is no built-in rule. Did you mean 'adam'?",
        ),
        ("algorithm.name", "a2cc", "algorithm.name: No algorithm is named 'a2cc'. Did you mean 'a2c'?"),
        ("run.steps", 10.5, "run.steps: should be a valid integer"),
        ("run.steps", True, "run.steps: should be a valid integer, not 'true'"),
        ("runner.workers", 2, "runner.workers: unknown key"),
        ("network.hiden", [4], "network.hiden: unknown key. Did you mean 'hidden'?"),
        ("network.name", "nature-cnn", "network.name: needs uint8 images"),
        ("buffer.capacity", 5, "[buffer]: a2c uses no buffer"),
        ("evalution.period", 5, "[evalution]: unknown table. Did you mean 'evaluation'?"),
        ("evaluation.env.ids", "x", "evaluation.env.ids: unknown key. Did you mean 'id'?"),
        ("evaluation.env.id", "Acrobot-v1", "evaluation.env: is not the environment"),
        (
            "env.id",
            "CartPol-v1",
            "env.id: Gymnasium has no environment 'CartPol-v1'. Did you mean 'CartPole-v1'?",
        ),
        ("env.id", "Taxi-v3", "env.id: Gymnasium has no environment 'Taxi-v3'. Did you mean 'Taxi-v4'?"),
        ("env.id", "ALE/Pnog-v5", "env.id: ale-py has no game 'ALE/Pnog-v5'. Did you mean 'ALE/Pong-v5'?"),
        ("env.id", "nowhere:Thing-v0", "env.id: cannot import 'nowhere'"),
        ("env.kwargs.colour", 1, "env.kwargs: CartPole-v1 refuses them"),
        ("steps", 5, "steps: every setting belongs to a table"),
    ],
)
def test_a_mistake_names_its_source_and_key_and_leaves_no_folder(key, value, expected):
    Path("mine.toml").write_text(CLEAN)
    with pytest.raises(rlplug.UserError) as caught:
        rlplug.run("mine.toml", {key: value})
    assert str(caught.value).startswith(f"overrides: {expected}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"run.steps": None}, "run: needs a limit"),
        (
            {"run.steps": None, "run.minutes": 1, "algorithm.lr_schedule": "linear"},
            "needs run.steps or run.horizon",
        ),
        ({"env.kwargs.render_mode": None}, "one that TOML can hold"),
        ({"run.target_return": 1, "evaluation.period": 0}, "no evaluation would ever see"),
        ({"algorithm.name": "a3c", "trainer.num_nodes": 2}, "starts its own workers"),
        ({"algorithm.name": "a3c", "runner.workers": 10**6}, "too many"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(overrides, expected):
    with pytest.raises(rlplug.UserError, match=expected):
        rlplug.run(tomllib.loads(CLEAN), overrides)


def test_extends_merges_tables_and_blames_the_file_that_set_the_key():
    Path("bases").mkdir()
    Path("bases/base.toml").write_text(CLEAN + "minutes = 3\n[env.kwargs]\na = 1\nB = 2\n")
    child = 'extends = "bases/base.toml"\n[env.kwargs]\na = 5\n[run]\nminutes = "none"\n'
    recipe = read(child, {"run.seed": 4})
    assert recipe.env.settings.kwargs == {"a": 5, "B": 2}
    assert (recipe.run.steps, recipe.run.minutes, recipe.run.seed) == (1_000_000, None, 4)

    Path("bases/base.toml").write_text(CLEAN + "sed = 3\n")
    with pytest.raises(rlplug.UserError, match=r"^bases.base.toml: run.sed: unknown key"):
        read(child)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('extends = "mine.toml"', "extending itself"),
        ('extends = "absent.toml"', "extends: absent.toml: no such recipe"),
        ("[run]\nsteps = 1,000", "not valid TOML.*line 2"),
        ("[run]\nsteps = 1\nSteps = 2", "given twice"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
        ("", "algorithm.name: missing. Choose from: a2c"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_explained(text, expected):
    with pytest.raises(rlplug.UserError, match=f"mine.toml: .*{expected}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a.b=1e6", 1e6), ("a.b = [1, 2]", [1, 2]), ("a.b=ALE/Pong-v5", "ALE/Pong-v5"), ("a.b=False", False)],
)
def test_set_reads_toml_values_and_bare_words(text, value):
    assert parse_assignment(text) == ("a.b", value)


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_are_valid_and_found_from_any_folder(name):
    data = {} if "env" in rlplug.read_recipe(name) else {"data.path": "log.csv"}
    recipe = validate(read_draft(f"recipes/{name}.toml", data))
    assert recipe.tables() == validate(read_draft(name, data)).tables()
    assert bundled_recipes()[name][0][0].read_text().startswith("# ")


def test_the_resolved_recipe_states_everything_and_resolves_to_itself():
    resolved = prepare(read_draft("atari/a3c-pong", {"env.sticky_actions": None})).setup.recipe
    tables = tomllib.loads(resolved.to_toml())
    assert tables["env"]["sticky_actions"] == 0.25
    assert tables["run"]["horizon"] == tables["run"]["steps"]
    assert "auto" not in (tables["run"]["compile"], tables["trainer"]["accelerator"])
    assert prepare(read_draft(tables)).setup.recipe.tables() == tables


def test_only_a_long_run_of_a_large_network_is_compiled_where_there_is_a_compiler(make_setup, monkeypatch):
    monkeypatch.setenv("CXX", "sh")
    large = {"network__hidden": [512, 512]}
    assert make_setup(run__steps=100_000, **large).recipe.run.compile == "trace"
    assert make_setup(run__steps=10**8).recipe.run.compile == "trace"
    assert make_setup(run__steps=10**8, **large).recipe.run.compile == "native"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert make_setup(run__steps=10**8, **large).recipe.run.compile == "trace"
    assert make_setup(run__compile="native").recipe.run.compile == "trace"


def test_a_missing_extra_is_named(make_setup, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium.envs.mujoco.hopper_v5", None)
    with pytest.raises(
        rlplug.UserError, match=r'needs the mujoco extra. Run: pip install "gymnasium.mujoco."'
    ):
        make_setup(env__id="Hopper-v5")


@pytest.mark.parametrize(
    "entry",
    [it for it in installed().of_kind("algorithm") if getattr(it.plugin.settings, "uses_data", "") != "only"],
    ids=lambda entry: entry.plugin.name,
)
@pytest.mark.slow
def test_a_recipe_needs_only_an_algorithm_an_environment_and_a_limit(entry):
    env_id = "FrozenLake-v1" if "discrete" in entry.plugin.actions else "Pendulum-v1"
    env_id = entry.plugin.trial.get("env.id", env_id)
    tables = {"algorithm": {"name": entry.plugin.name}, "env": {"id": env_id}, "run": {"minutes": 1e-9}}
    assert (
        rlplug.run(tables, {"runner.name": "sync", "evaluation.episodes": 2}, quiet=True).summary["steps"] > 0
    )
