"""A function that records itself on its first call, and now and then checks that this still holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import Any

from torch import Tensor

from rlplug.contracts.compiler import Function
from rlplug.gradient.recording import comparison
from rlplug.gradient.recording.comparison import copy_of
from rlplug.gradient.recording.eligibility import PlainIfNeeded, first_undeclared, modules_in
from rlplug.gradient.recording.plain_call import SecondDerivative
from rlplug.gradient.recording.recorder import Recorder
from rlplug.gradient.recording.snapshot import Snapshot
from rlplug.gradient.recording.trial import Trial, generators, set_generators
from rlplug.plugins.records import CompilerPlugin
from rlplug.system.console import notice

WORK_PER_CHECK = 600  # in time. A learner has up to four functions, so their checks cost under 1%
EARLY_CHECKS = (2, 20, 200)  # calls, for code that is new to rlplug
FREE_RECORDINGS, CALLS_PER_RECORDING = 8, 500
COST = "which takes several times as long on a small network"
_checks_often = ContextVar("checks_often", default=False)


@contextmanager
def checking_often() -> Iterator[None]:
    """For tests: each of a function's first calls is checked, and later one in every few."""
    token = _checks_often.set(True)
    try:
        yield
    finally:
        _checks_often.reset(token)


@dataclass(frozen=True)
class Options:
    """How a learner's or an agent's functions are recorded."""

    compilers: Sequence[CompilerPlugin] | None
    """In the order that they are asked. With None nothing is recorded."""
    builder: Any = None
    """The algorithm, whose promise covers the bare functions that it has put into modules."""
    is_watched: bool = True
    """Whether other code may replace attributes between calls."""
    say: Callable[[str], None] = notice


class Part:
    """Modules that are recorded, or not, together: a policy, or a loss."""

    def __init__(self, name: str, roots: Iterable[Any], options: Options) -> None:
        self.name, self.roots, self.options = name, list(roots), options
        self.obstacle: str | None = None
        """Why it runs as plain PyTorch, though the recipe allows recording."""
        self.is_at_fault = False
        """Whether its code broke a promise, or a compiler gave a wrong result."""
        self.has_drifted = False
        """Whether only a comparison with plain PyTorch showed that, which a run makes seldom."""
        self.recordings = self.looks = 0
        self.functions: list[Recorded] = []
        self._snapshot: Snapshot | None = None
        self.modules = modules_in(self.roots)
        self._check_promises()

    @property
    def is_recorded(self) -> bool:
        return self.options.compilers is not None and self.obstacle is None

    def bind(self, function: Function) -> "Recorded":
        """For inputs that keep their shapes. The results last until the next call."""
        self.functions.append(Recorded(function, self))
        return self.functions[-1]

    def look(self) -> None:
        """Call it after code that may have changed the modules in other ways than writing to tensors."""
        self.looks += 1
        if self._snapshot is not None and self.is_recorded and (change := self._snapshot.change()):
            if change.is_structural:
                return self.start_anew(change.name)
            self.give_up(f"{change.name} changes, and is no tensor")
        return None

    def start_anew(self, changed: str = "a parameter") -> None:
        self.modules, self._snapshot = modules_in(self.roots), None
        self.recordings += 1
        if self.is_recorded and self.recordings > FREE_RECORDINGS + self.looks // CALLS_PER_RECORDING:
            self.give_up(f"{changed} is replaced again and again, where `copy_` would keep it in place")
        self._check_promises()
        for function in self.functions:
            function.forget()

    def give_up(self, obstacle: str, is_at_fault: bool = True) -> None:
        self.obstacle, self.is_at_fault = obstacle, is_at_fault
        self.options.say(f"The {self.name} is not recorded: {obstacle}. It runs as plain PyTorch, {COST}.")
        for function in self.functions:
            function.forget()

    def record(self, function: Function, inputs: list[Tensor]) -> Recorder:
        self.look()
        self.looks -= 1
        before = Snapshot(self.roots)
        recorder = Recorder(function, inputs, self._plain_modules, is_wary=self.options.is_watched)
        if recorder.obstacle is None and (change := before.change(in_a_call=True)):
            recorder.obstacle = f"it assigns {change.name}, which a graph would do only once"
        self._snapshot = Snapshot(self.roots)
        return recorder

    def state_dict(self) -> dict[str, Any]:
        """Plain PyTorch rounds differently, so an exact resume has to make the same choice."""
        return {
            "obstacle": self.obstacle if self.is_at_fault else None,
            "counts": (self.recordings, self.looks),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recordings, self.looks = state["counts"]
        if state["obstacle"] and self.is_recorded:
            self.give_up(state["obstacle"])

    def _check_promises(self) -> None:
        if not self.is_recorded:
            return None
        if obstacle := first_undeclared(self.roots, self.options.builder):
            return self.give_up(obstacle, is_at_fault=False)
        children = (it.plain_child() for it in self.modules if isinstance(it, PlainIfNeeded))
        self._plain_modules = [child for child in children if child is not None]
        for child in self._plain_modules:
            self.options.say(
                f"The network is not recorded: {first_undeclared([child])}. It runs as plain PyTorch within "
                "the recorded policy and loss, which takes about three times as long if it is small."
            )
        return None


class Recorded:
    def __init__(self, function: Function, part: Part) -> None:
        self.plain, self.part = function, part
        self.compiler = ""
        """The name of the one that has taken it, if any has."""
        self._outline: list[Any] | None = None
        self.forget()

    def forget(self) -> None:
        self._run, self.calls, self._outline = self.plain, 0, None
        self._is_provisional = False
        self._check_at = -inf if self.part.is_recorded else inf
        self._early = list(EARLY_CHECKS) if self.part.options.is_watched and self.part.is_recorded else []
        self._next_early = self._early.pop(0) if self._early else 0

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        self.calls += 1
        if perf_counter() > self._check_at or self.calls == self._next_early:
            return self._checked(inputs)
        return self._run(inputs)

    def _checked(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Runs the plain function under a recorder. In any doubt, its results are the ones used."""
        began, part, device = perf_counter(), self.part, inputs[0].device
        copies, random_state = list(map(copy_of, inputs)), generators(device)
        try:
            recorder = part.record(self.plain, copies)
        except SecondDerivative:
            part.give_up("it takes a second derivative through a network that is not recorded", False)
            set_generators(device, random_state)
            return self.plain(inputs)
        obstacle, is_first = recorder.obstacle, self._outline is None
        needs_compiling = is_first
        if obstacle is None and part.is_recorded:
            recording = recorder.recording()
            now = comparison.outline(recording)
            # A first call may have filled caches, and then the second shows what all later ones do.
            if self._is_provisional and [it[0] for it in self._outline or ()] != [it[0] for it in now]:
                needs_compiling = part.options.is_watched
            elif self._outline is not None:
                obstacle = comparison.first_difference(self._outline, now)
            self._outline, self._is_provisional = now, is_first
            if recorder.has_plain_calls:  # which cannot be undone, and whose graph rounds as they just did
                self._run = recording.in_python() if needs_compiling else self._run
            elif obstacle is None:
                trial = Trial(recorder, recording, inputs, random_state)
                obstacle = self._compile(trial) if needs_compiling else self._compare(trial)
                if obstacle is None:
                    trial.rewind()
                    self._schedule(began, needs_compiling)
                    return self._run(inputs)
                trial.keep_plain()
            self._schedule(began, needs_compiling)
            part.has_drifted = obstacle is not None
        if obstacle is not None and part.is_recorded:
            part.give_up(obstacle)
        for original, copy in zip(inputs, copies, strict=True):
            if copy._version:
                original.copy_(copy)
        return recorder.results

    def _schedule(self, began: float, has_compiled: bool) -> None:
        now = perf_counter()
        spent = min(now - began, 0.05) if has_compiled else now - began  # compiling is not done again
        self._check_at = now + WORK_PER_CHECK * spent
        if _checks_often.get():
            self._next_early = self.calls + 1 + self.calls // 4
        elif self.calls == self._next_early:
            self._next_early = self._early.pop(0) if self._early else 0

    def _compile(self, trial: Trial) -> str | None:
        for plugin in self.part.options.compilers or ():
            try:
                if (compiled := plugin.load()(trial.recording)) is None:
                    continue
                problem = None if trial.agrees(compiled) else "its results differ from plain PyTorch's"
            except Exception as error:
                problem = next(iter(str(error).strip().splitlines()), type(error).__name__)
            if problem is None:
                self._run, self.compiler = compiled, plugin.name
                return None
            self.part.options.say(
                f"The compiler {plugin.name!r} is passed over for the {self.part.name}: {problem}"
            )
        self._run, self.compiler = trial.recording.in_python(), ""
        return self._compare(trial)

    def _compare(self, trial: Trial) -> str | None:
        return None if trial.agrees(self._run) else "its graph has given other results than plain PyTorch"


def recorded(
    name: str, module: Any, function: Function, compilers: Sequence[CompilerPlugin] | None
) -> Function:
    """For a module that changes only by writes to its tensors, and inputs that keep their shapes."""
    return Part(name, [module], Options(compilers, is_watched=False)).bind(function)
