"""Copies of an environment, each in a process of its own."""

import pickle
import random
import sys
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import cloudpickle
import numpy as np

from rlplug import (
    Array,
    Arrays,
    Child,
    Spaces,
    Step,
    TrainingError,
    UserError,
    seed_globally,
)
from rlplug_gymnasium.copies import Batch, Copies, Outcome, open_batch
from rlplug_gymnasium.maker import Maker


class Processes:
    def __init__(self, maker: Maker, count: int, masked: bool | None) -> None:
        self._name, self._children = maker.settings.id, list[Child]()
        pickled = cloudpickle.dumps(maker)
        try:
            for index in range(count):
                arguments = pickled, masked, (index, count), random.getrandbits(32)
                self._children.append(Child(f"A process of {self._name}", _serve, *arguments))
            self.spaces: Spaces
            (self.spaces, each), *others = self._replies()
            if any(spaces.differences(self.spaces) for spaces, _ in others):
                raise UserError(
                    "its copies have different spaces, and one agent cannot fit them all", "env.id"
                )
            if each > 1:
                raise UserError(f"cannot split {self._name}, which is a batch already", "env.subprocess")
        except BaseException:
            self.close()
            raise
        self.count = count
        self.follow(self.spaces)  # each process may have its keys in another order

    def follow(self, spaces: Spaces) -> None:
        self.spaces.follow(spaces)
        self._ask("follow", [spaces] * self.count)
        self._replies()

    def reset_once(self, seed: int) -> Arrays:
        self._ask("reset_once", range(seed, seed + self.count))
        return _joined(self._replies())

    def reset(self, seed: int | None) -> Arrays:
        self._ask("reset", [None if seed is None else seed + index for index in range(self.count)])
        return _joined(self._replies())

    def step(self, actions: Array) -> Outcome:
        self.send(actions)
        return self.receive()

    def send(self, actions: Array) -> None:
        self._ask("step", actions[:, None])

    def receive(self) -> Outcome:
        steps, raw_rewards, infos = zip(*self._replies(), strict=True)
        observations, rewards, terminations, truncations, finals = zip(*steps, strict=True)
        columns = map(np.concatenate, (rewards, terminations, truncations))
        final = {index: own[0] for index, own in enumerate(finals) if own}
        step = Step(_joined(observations), *columns, final)  # type: ignore[call-arg, arg-type]
        return step, np.concatenate(raw_rewards), {index: infos[index][0] for index in final}

    def change(self, values: Mapping[str, Any]) -> None:
        self._ask("change", [values] * self.count)
        self._replies()

    def call(self, request: tuple[str, tuple[Any, ...]]) -> tuple[Any, ...]:
        self._children[0].send(("call", request))
        if isinstance(reply := self._children[0].receive(), Exception):
            raise reply
        return reply

    def save(self) -> bytes | None:
        self._ask("save", [None] * self.count)
        parts = self._replies()
        return pickle.dumps(parts) if all(part[0] for part in parts) else None

    def load(self, saved: bytes) -> bool:
        self._ask("load", pickle.loads(saved))
        return all(self._replies())

    def close(self) -> None:
        children, self._children = self._children, []
        Child.end_all(children)

    def _ask(self, method: str, arguments: Any) -> None:
        for child, argument in zip(self._children, arguments, strict=True):
            child.send((method, argument))

    def _replies(self) -> list[Any]:
        replies = []
        for child in self._children:
            replies.append(child.receive())
            if isinstance(replies[-1], Exception):
                raise replies[-1]
        return replies


def _joined(parts: Any) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _serve(pipe: Any, pickled_maker: bytes, masked: bool | None, place: tuple[int, int], seed: int) -> None:
    try:
        maker = pickle.loads(pickled_maker)
        seed_globally(seed)
        with closing(open_batch(maker, 1, masked)) as copies:
            if isinstance(copies, Copies):
                copies.place = place
            pipe.send((copies.spaces, copies.count))
            while True:
                pipe.send(_answer(copies, *pipe.recv()))
    except Exception as error:
        is_explained = isinstance(error, UserError | TrainingError)
        with suppress(OSError):  # a closed pipe is the order to exit
            pipe.send(
                error if is_explained else TrainingError(f"An environment failed:\n{traceback.format_exc()}")
            )


def _answer(copies: Batch, method: str, argument: Any) -> Any:
    """This process has global generators of its own to seed, save and restore."""
    torch = sys.modules.get("torch")
    if method == "save":
        drawn = [torch.get_rng_state().numpy()] if torch else []
        return copies.save(), random.getstate(), np.random.get_state(), *drawn
    if method == "load":
        is_restored = copies.load(argument[0])
        random.setstate(argument[1])
        np.random.set_state(argument[2])
        if torch and argument[3:]:
            torch.set_rng_state(torch.from_numpy(argument[3]))
        return is_restored
    if method in ("reset", "reset_once") and argument is not None:
        seed_globally(argument)
    return getattr(copies, method)(argument)
