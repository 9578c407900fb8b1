"""The two parsers that are ours, on generated input: `--set` values and the Go Text Protocol."""

import re
from functools import cache

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import rlplug
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_search.gtp import Engine

scalars = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.dates()
values = st.recursive(
    scalars, lambda it: st.lists(it, max_size=3) | st.dictionaries(st.text(), it, max_size=3)
)
ANY_TEXT = st.text(st.sampled_from("=\"'[]{},.#\n\\ 01aetrufls-_:") | st.characters())
VERTICES = [f"{column}{row}" for column in "abc" for row in "123"] + ["pass"]
moves = st.lists(st.tuples(st.sampled_from(["b", "W", "black"]), st.sampled_from(VERTICES)), max_size=20)


@settings(max_examples=200)
@given(values)
def test_a_value_in_toml_is_read_as_that_value(value):
    text = tomli_w.dumps({"it": [[value]]}).partition("=")[2]
    assert rlplug.parse_assignment(f"a.b ={text}") == ("a.b", [[value]])


@settings(max_examples=200)
@given(st.from_regex(r"[A-Za-z/][\w/:.=# -]*\w", fullmatch=True).filter(lambda it: it.isascii()))
def test_a_name_needs_no_quotes(name):
    if name.lower() not in ("true", "false", "inf", "nan"):
        assert rlplug.parse_assignment(f"env.id={name}") == ("env.id", name)


@pytest.mark.parametrize("text", ["12#4", "1\nother = 2", "2024-13-01", "007", "9" * 5000])
def test_no_part_of_a_value_is_dropped(text):
    assert rlplug.parse_assignment(f"it={text}") == ("it", text)


@settings(max_examples=300)
@given(st.sampled_from(["run.steps", "env.kwargs.a", "network.hidden", "run", ""]) | ANY_TEXT, ANY_TEXT)
def test_any_assignment_is_taken_or_explained(key, value):
    from rlplug.recipe.validation import validate

    try:
        recipe = validate(read_draft("a2c", dict([rlplug.parse_assignment(f"{key}={value}")])))
    except rlplug.UserError as error:
        assert str(error)
    else:
        assert recipe.algorithm.name == "a2c"


@cache
def agent():
    tables = {
        "algorithm": {"name": "uct", "simulations": 5},
        "env": {"id": "go", "size": 3},
        "run": {"steps": 1},
    }
    return prepare(read_draft(tables)).agent


words = st.sampled_from([*Engine.__dict__, *VERTICES, "b", "w", "3", "7.5", "nan", "²"]).map(
    lambda it: it.removeprefix("do_")
)


@settings(max_examples=150)
@given(st.lists(st.lists(words | st.text(max_size=4), max_size=4).map(" ".join), max_size=15))
def test_any_line_gets_one_well_formed_answer_and_a_refusal_changes_nothing(lines):
    engine = Engine(agent())
    for line in lines:
        before, answer = [it.history for it in engine.past], engine.answer(line)
        assert answer is None or (re.match(r"[=?][0-9]*( |$)", answer) and "\n\n" not in answer)
        if answer is None or answer[0] == "?":
            assert [it.history for it in engine.past] == before


@given(moves, st.integers(0, 999))
def test_an_id_is_echoed_and_undo_takes_back_each_move(moves, number):
    engine, boards = Engine(agent()), []
    for colour, vertex in moves:
        board = engine.answer("showboard")
        answer = engine.answer(f"\t{number} play {colour}  {vertex.upper()} # a remark\r\n")
        assert answer in (f"={number}", f"?{number} illegal move")
        boards += [board] * (answer[0] == "=")
    for board in reversed(boards):
        assert (engine.answer("undo"), engine.answer("showboard")) == ("=", board)
    assert engine.answer("undo") == "? cannot undo"


def test_bytes_that_are_not_text_are_named():
    assert Engine(agent()).answer(b"3 nam\xe9 # caf\xe9".decode(errors="replace")) == "?3 not UTF-8 text"
