"""Recorded games, as positions with the move that was played and the result."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlplug import UserError
from rlplug_search.games.boards import Go
from rlplug_search.games.game import Game, Position

KEY = "data.path"
RESULTS = {"1-0": 1.0, "0-1": -1.0, "1/2-1/2": 0.0, "1/2": 0.0}
SGF_TOKEN = re.compile(r"([()])|([A-Za-z]*)\s*\[((?:[^\]\\]|\\.)*+)\]", re.DOTALL)
Record = tuple[str, list[str], float | None]
"""A game's place, its moves by name, and the first player's result if that is stated."""


def read_positions(path: str, game: Game) -> TensorDictBase:
    if game.has_chance:
        raise UserError("cannot tell the chance events of a game", KEY)
    given = Path(path).expanduser()
    files = (
        sorted(it for it in given.rglob("*") if it.suffix.lower() in (".sgf", ".txt"))
        if given.is_dir()
        else [given]
    )
    games = []
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}", KEY) from None
        records = _sgf(file, text, game) if text.lstrip().startswith("(") else _lists(file, text, game)
        games += [_positions(game, *it) for it in records if it[1]]
    if not games:
        raise UserError(f"{given} holds no games", KEY)
    return torch.cat(games)  # type: ignore[arg-type]


def _lists(file: Path, text: str, game: Game) -> Iterator[Record]:
    """A game on each line. Moves whose names have one character need nothing between them."""
    start = game.new()
    is_short = all(len(game.move_name(start.state, it)) == 1 for it in range(game.move_count))
    for number, line in enumerate(text.splitlines(), 1):
        words = re.findall(r"[^\s,;\"]+", line.partition("#")[0])
        result = RESULTS[words.pop()] if words and words[-1] in RESULTS else None
        yield f"{file}, line {number}", list("".join(words)) if is_short else words, result


def _sgf(file: Path, text: str, game: Game) -> Iterator[Record]:
    """The main line of each game, which ends at its first closing bracket."""
    if not isinstance(game, Go):
        raise UserError(f"{file} is SGF, which is read only for Go", KEY)
    depth, count, is_main, size = 0, 0, False, game.settings.size
    for bracket, name, value in SGF_TOKEN.findall(text):
        if bracket == "(" and not depth:
            count, is_main, moves, result = count + 1, True, list[str](), None
        place, depth = f"{file}, game {count}", depth + (bracket == "(") - (bracket == ")")
        if bracket == ")" and is_main:
            is_main = False
            yield place, moves, result
        elif not is_main:
            continue
        elif name in ("AB", "AW") or (name == "SZ" and value.strip() != str(size)):
            raise UserError(
                f"{place}: has {name}[{value}], and should begin on an empty board of size {size}", KEY
            )
        elif name == "RE":
            result = {"b+": 1.0, "w+": -1.0, "0": 0.0, "dr": 0.0, "ji": 0.0}.get(value.strip().lower()[:2])
        elif name in ("B", "W"):
            if name != "BW"[len(moves) % 2]:
                raise UserError(f"{place}: move {len(moves) + 1} is by the player who has just moved", KEY)
            point = [ord(it) - ord("a") for it in value]
            is_on_board = len(point) == 2 and 0 <= min(point) <= max(point) < size
            moves.append(
                f"{game.columns[point[0]]}{size - point[1]}"
                if is_on_board
                else "pass"
                if value in ("", "tt")
                else value
            )


def _positions(game: Game, place: str, names: list[str], result: float | None) -> TensorDictBase:
    position, seen, played = game.new(), list[Position](), list[int]()
    for name in names:
        legal = {game.move_name(position.state, it).lower(): it for it in position.moves}
        if name.lower() not in legal:
            raise UserError(f"{place}: move {len(played) + 1}, {name!r}, is not legal", KEY)
        seen.append(position)
        played.append(legal[name.lower()])
        position = position.play(played[-1])
    if (result := position.result if result is None else result) is None:
        raise UserError(f"{place}: the game is not over, so it needs its result: 1-0, 0-1 or 1/2-1/2", KEY)
    planes = np.array([it.observation.ravel() for it in seen])
    columns = {
        "planes": planes if planes.itemsize == 1 else planes.astype(np.float32),
        "legal": game.masks(seen),
        "move": np.array(played),
        "value": np.array([-result if it.player else result for it in seen], np.float32),
    }
    return TensorDict({key: torch.from_numpy(it) for key, it in columns.items()}, [len(seen)])
