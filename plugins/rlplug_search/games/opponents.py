"""Whom an agent can play."""

import random
import shlex
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from rlplug import Agent, RunRecord, TrainingError, UserError, load
from rlplug_search.agent import SearchAgent
from rlplug_search.games.boards import Go
from rlplug_search.games.game import Game, Position
from rlplug_search.planners import PlayoutAgent
from rlplug_search.settings import UctSettings, uct_simulations

ANSWER_SECONDS, THINKING_SECONDS = 60, 1800
MOST_LINES, LONGEST_LINE = 1000, 10_000


class Opponent(ABC):
    @abstractmethod
    def choose(self, positions: list[Position]) -> Sequence[int | None]:
        """A move for each position, or None to resign."""

    def close(self) -> None: ...  # noqa: B027


class RandomOpponent(Opponent):
    def choose(self, positions: list[Position]) -> list[int]:
        return [random.choice(position.moves) for position in positions]


class AgentOpponent(Opponent):
    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def choose(self, positions: list[Position]) -> list[int]:
        agent = self.agent
        if isinstance(agent, SearchAgent):
            return [thought.choose(agent.deterministic) for thought in agent.think(positions)]
        first = np.ones(len(positions), bool)
        return agent.act_batch(positions[0].game.arrays(positions), first, agent.deterministic).tolist()


class RecurrentOpponent(AgentOpponent):
    """It is shown its earlier turns of each game again, so that it can play many at once."""

    def choose(self, positions: list[Position]) -> list[int]:
        return [self._choose(position) for position in positions]

    def _choose(self, position: Position) -> int:
        game, agent = position.game, self.agent
        line = accumulate(position.history, Position.play, initial=game.new(position.seed))
        moves = [
            agent.act_batch(game.arrays([seen]), np.array([turn == 0]), agent.deterministic)
            for turn, seen in enumerate(it for it in line if it.player == position.player)
        ]
        return int(moves[-1][0])


class GtpOpponent(Opponent):
    """A Go program in a process of its own. It is told each game anew, so that it can play many at once."""

    def __init__(self, command: str, game: Go) -> None:
        self.command, self.game = command, game
        self._process: subprocess.Popen[str] | None = None
        self._start()

    def choose(self, positions: list[Position]) -> list[int | None]:
        return [self._choose(position) for position in positions]

    def close(self) -> None:
        if self._process is not None:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._process.communicate("quit\n", timeout=5)
            self._process.kill()
            self._process.wait()

    def _choose(self, position: Position) -> int | None:
        names = [self.game.move_name(position.state, move).lower() for move in range(self.game.move_count)]
        self._ask("clear_board")
        for ply, move in enumerate(position.history):
            self._ask(f"play {'bw'[ply % 2]} {names[move]}")
        reply = self._ask(f"genmove {'bw'[position.player]}").lower()
        if reply != "resign" and (reply not in names or names.index(reply) not in position.moves):
            raise TrainingError(f"{self.command!r} plays {reply!r}, which is not legal here:\n{position}")
        return None if reply == "resign" else names.index(reply)

    def _ask(self, request: str) -> str:
        assert self._process is not None and self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # the empty reply below reports it
            print(request, file=self._process.stdin, flush=True)
        reply, seconds = "", THINKING_SECONDS if request.startswith("genmove") else ANSWER_SECONDS
        (alarm := threading.Timer(seconds, self._process.kill)).start()
        try:
            for _ in range(MOST_LINES):
                line = self._process.stdout.readline(LONGEST_LINE)
                if not line or (reply and not line.strip()):
                    break
                if (reply := reply + line.strip())[:1] not in "=?":  # and its end may never come
                    break
        finally:
            is_late = alarm.finished.is_set() or not alarm.is_alive()
            alarm.cancel()
        if not reply.startswith("="):
            said = repr(reply[:80]) if reply else f"nothing for {seconds} s" if is_late else "nothing"
            raise TrainingError(f"{self.command!r} answers {request!r} with {said}")
        return reply[1:].strip()

    def _start(self) -> None:
        try:
            pipe = subprocess.PIPE
            # Windows splits a command itself, and its paths have backslashes.
            command = self.command if sys.platform == "win32" else shlex.split(self.command)
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, errors="replace")
        except (OSError, ValueError, IndexError) as error:
            raise UserError(f"cannot start {self.command!r}: {error}", "env.opponent") from None
        try:
            self._ask(f"boardsize {self.game.settings.size}")
            self._ask(f"komi {self.game.settings.komi}")
        except TrainingError as error:
            self._process.kill()
            self.close()
            raise UserError(f"{error}, and GTP's word for success begins with =", "env.opponent") from None


def make_opponent(name: str, game: Game) -> Opponent:
    if name.strip().lower() == "random":
        return RandomOpponent()
    if simulations := uct_simulations(name):
        return AgentOpponent(PlayoutAgent(UctSettings(simulations=simulations), game.spaces, True, game))
    if name.lower().startswith("gtp:"):
        if not isinstance(game, Go):
            raise UserError("only Go is played over GTP", "env.opponent")
        return GtpOpponent(name[4:], game)
    if not (folder := Path(name).expanduser()).is_dir():
        raise UserError(
            f'{name!r} is no run folder, and not "random", "uct:SIMULATIONS" or "gtp:COMMAND"', "env.opponent"
        )
    agent = load(folder, device="auto")
    rules = type(getattr(agent, "game", None) or game), agent.spaces.fields, agent.spaces.action_space
    if rules != (type(game), game.spaces.fields, game.spaces.action_space):
        raise UserError(f"{name} plays another game, or sees it differently", "env.opponent")
    has_memory = any(map(RunRecord(folder).recipe.get("network", {}).get, ("lstm", "memory")))
    return (RecurrentOpponent if has_memory else AgentOpponent)(agent)
