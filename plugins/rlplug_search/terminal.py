"""`rlplug play`: a person against an agent."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlplug import PluginOption, RunArgument, RunRecord, TrustOption, UserError, load, say

if TYPE_CHECKING:
    from rlplug_search.agent import Thought
    from rlplug_search.games.game import Position

SimulationsOption = Annotated[int | None, typer.Option(min=2, help="For each move. Default: as in the run.")]
SHOWN_MOVES, BAR_WIDTH = 7, 20
HELP = "Type a move, or one of: moves, hint, undo, quit."


def load_player(run: Path, simulations: int | None, files: list[Path] | None, trust: bool) -> Any:
    key = "rollouts" if "rollouts" in RunRecord(run).recipe.get("algorithm", {}) else "simulations"
    overrides = {f"algorithm.{key}": simulations} if simulations else {}
    agent = load(run, overrides=overrides, plugins=files or [], trust=trust, device="auto")
    if getattr(agent, "game", None) is None:
        raise UserError(f"{run} is not a run of alphazero, uct or rollout on a game.")
    return agent


def play(
    run: RunArgument,
    second: Annotated[bool, typer.Option("--second", help="Let the agent move first.")] = False,
    simulations: SimulationsOption = None,
    files: PluginOption = None,
    trust: TrustOption = False,
) -> None:
    """Play a game against an agent, and see what it thinks of its moves."""
    agent = load_player(run, simulations, files, trust)
    position, turns = agent.game.new(), list[Any]()
    say(f"You move {'second' if second else 'first'}. {HELP}")
    while position.result is None:
        if position.player != second:
            (thought,) = agent.think([position])
            say(f"\n{describe(thought, position)}\nThe agent plays {_name(position, thought.choose())}.")
            position = position.play(thought.choose())
            continue
        say(f"\n{position}")
        match _ask(position, agent, bool(turns)):
            case "quit":
                return
            case "undo":
                position = turns.pop()
            case move:
                turns.append(position)
                position = position.play(move)
    own = position.result * (1 - 2 * second)
    say(f"\n{position}\n{'You win' if own > 0 else 'The agent wins' if own < 0 else 'It is a draw'}.")


def describe(thought: "Thought", position: "Position") -> str:
    """The likeliest moves, each with its expected result: from -1 for a loss to 1 for a win."""
    ranked = sorted(zip(thought.probabilities, thought.values, thought.actions, strict=True), reverse=True)
    rows = [(_name(position, move), share, value) for share, value, move in ranked[:SHOWN_MOVES] if share]
    width = max(4, *(len(name) for name, *_ in rows))
    lines = [
        f"{name:>{width}}  {value:+6.2f}  {share:11.0%} {'#' * round(share * BAR_WIDTH)}".rstrip()
        for name, share, value in rows
    ]
    return "\n".join([f"{'move':>{width}}  result  probability", *lines])


def _name(position: "Position", move: int) -> str:
    return position.game.move_name(position.state, int(move))


def _ask(position: "Position", agent: Any, can_undo: bool) -> int | str:
    names = {move: _name(position, move) for move in position.moves}
    moves = {"".join(name.lower().split()): move for move, name in names.items()}
    while True:
        try:
            typed = "".join(input("Your move: ").lower().split())
        except EOFError:
            say()
            return "quit"
        if typed in moves:
            return moves[typed]
        if typed in ("quit", "exit", "resign") or (typed == "undo" and can_undo):
            return "undo" if typed == "undo" else "quit"
        if typed == "hint":
            say(describe(agent.think([position])[0], position))
        elif typed == "undo":
            say("You have no move to take back.")
        else:
            complaint = "" if typed == "moves" else f"{typed!r} is not a legal move. {HELP}\n"
            say(f"{complaint}Legal moves: {', '.join(names.values())}")
