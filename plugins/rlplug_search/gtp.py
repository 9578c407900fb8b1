"""`rlplug gtp`: a Go agent behind version 2 of the Go Text Protocol."""

import re
import sys
from importlib.metadata import version
from typing import Any

from rlplug import PluginOption, RunArgument, TrustOption, UserError
from rlplug_search.terminal import SimulationsOption, load_player

COLOURS = {"b": 0, "black": 0, "w": 1, "white": 1}


class Refusal(Exception):
    """A command fails, and the session goes on."""


class Engine:
    """Each method that begins with `do_` is a command."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.game, self.has_quit = agent, agent.game, False
        self.commands = sorted(name[3:] for name in dir(self) if name.startswith("do_"))
        self.do_clear_board()

    def answer(self, line: str) -> str | None:
        """None for a line with no command."""
        words = re.sub(r"[\x00-\x08\x0a-\x1f\x7f\ufeff]|#.*", "", line).lower().split()
        number = words.pop(0) if words and re.fullmatch("[0-9]+", words[0]) else ""
        if not words:
            return f"?{number} unknown command" if number else None
        try:
            if "\ufffd" in "".join(words):
                raise Refusal("not UTF-8 text")
            if words[0] not in self.commands:
                raise Refusal("unknown command")
            command = getattr(self, f"do_{words[0]}")
            if len(words) != command.__code__.co_argcount:
                raise Refusal("syntax error")
            return f"={number} {command(*words[1:]) or ''}".rstrip()
        except Refusal as refusal:
            return f"?{number} {refusal}"

    def do_protocol_version(self) -> str:
        return "2"

    def do_name(self) -> str:
        return "rlplug"

    def do_version(self) -> str:
        return version("rlplug")

    def do_known_command(self, name: str) -> str:
        return str(name in self.commands).lower()

    def do_list_commands(self) -> str:
        return "\n".join(self.commands)

    def do_quit(self) -> None:
        self.has_quit = True

    def do_boardsize(self, size: str) -> None:
        if size != str(self.game.settings.size):
            raise Refusal("unacceptable size")
        self.do_clear_board()

    def do_clear_board(self) -> None:
        self.past = [self.game.new()]

    def do_komi(self, komi: str) -> None:
        """The search scores its games with it. The network's values are still for the komi of its run."""
        try:
            settings = type(self.game.settings)(**self.game.settings.model_dump() | {"komi": komi})
        except ValueError:
            raise Refusal("syntax error") from None
        self.game = type(self.game)(settings)
        self.past = [self.game.replay(0, position.history) for position in self.past]

    def do_play(self, colour: str, vertex: str) -> None:
        position = self._turn_of(colour)
        moves = {self.game.move_name(position.state, move).lower(): move for move in position.moves}
        if vertex not in moves and (position.moves or vertex != "pass"):
            raise Refusal("illegal move")
        self.past.append(position.play(moves[vertex]) if moves else position)

    def do_genmove(self, colour: str) -> str:
        position = self._turn_of(colour)
        vertex = self.game.move_name(position.state, self.agent.act(position)) if position.moves else "pass"
        self.do_play(colour, vertex.lower())
        return vertex

    def do_undo(self) -> None:
        if len(self.past) == 1:
            raise Refusal("cannot undo")
        self.past.pop()

    def do_showboard(self) -> str:
        return f"\n{self.past[-1]}"

    def do_final_score(self) -> str:
        lead = self.game.lead(self.past[-1].state)
        return f"{'B' if lead > 0 else 'W'}+{abs(lead):g}" if lead else "0"

    def _turn_of(self, colour: str) -> Any:
        """In GTP either colour may move at any time, as with a handicap, and also after two passes."""
        if colour not in COLOURS:
            raise Refusal("syntax error")
        position, passing = self.past[-1], self.game.move_count - 1
        if position.player == COLOURS[colour]:
            return position
        history = list(position.history)
        while history[-1:] == [passing]:
            history.pop()
        position = self.game.replay(0, history)
        return position.play(passing) if position.player == 1 - COLOURS[colour] else position


def gtp(
    run: RunArgument,
    simulations: SimulationsOption = None,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Serve a Go agent over the Go Text Protocol, on standard input and output."""
    agent = load_player(run, simulations, files, trust)
    if not hasattr(agent.game, "lead"):
        raise UserError(f"{run} does not play the bundled Go.")
    engine = Engine(agent)
    for line in sys.stdin.buffer:
        if (answer := engine.answer(line.decode(errors="replace"))) is not None:
            print(answer, end="\n\n", flush=True)
        if engine.has_quit:
            return
