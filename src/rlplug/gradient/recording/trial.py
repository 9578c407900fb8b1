"""One call of the plain function, which can be undone and then repeated by a compiled one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlplug.contracts.compiler import Function, Recording
from rlplug.gradient.recording import comparison
from rlplug.gradient.recording.comparison import copy_of
from rlplug.gradient.recording.recorder import Recorder


class Trial:
    def __init__(
        self, recorder: Recorder, recording: Recording, inputs: list[Tensor], random_state: Any
    ) -> None:
        self.recorder, self.recording, self._before = recorder, recording, random_state
        self._inputs, self._device = inputs, inputs[0].device
        self._after = generators(self._device)
        self._changed = [(tensor, tensor.clone()) for tensor in recorder.changed_tensors()]
        self._expected = [it.clone() for it in self._outcome(recorder.results, recording.examples)]
        # Another worker may write to shared memory between the two calls, and they would rightly differ.
        self._is_racing = any(it.is_cpu and it.is_shared() for it in (*inputs, *recording.captured))

    def rewind(self) -> None:
        self.recorder.undo()
        set_generators(self._device, self._before)

    def keep_plain(self) -> None:
        self.recorder.results = self._expected[: len(self.recorder.results)]
        with torch.no_grad():
            for tensor, after in self._changed:
                tensor.copy_(after)
        set_generators(self._device, self._after)

    def agrees(self, function: Function) -> bool:
        found = self._call(function, list(map(copy_of, self._inputs)))
        if self._is_racing:
            return True
        if not all(map(torch.equal, generators(self._device), self._after)):
            return False
        excess = comparison.gaps(found, self._expected) - comparison.TOLERANCE
        # A tie, a kink or a cancellation magnifies rounding. A slight nudge then moves plain PyTorch as far.
        count = len(self.recorder.results) + len(self.recording.written)
        for seed in range(comparison.NUDGES):
            if (excess <= 0).all():
                break
            self.rewind()
            inputs, recording = comparison.nudged(self.recording, self._inputs, seed)
            moved = self._call(recording.in_python(), inputs)[:count]
            excess[:count][excess[:count] < 10 * comparison.gaps(moved, self._expected[:count])] = 0
        return bool((excess <= 0).all())

    def _call(self, function: Function, inputs: list[Tensor]) -> list[Tensor]:
        self.rewind()
        return [it.clone() for it in self._outcome(function(inputs), inputs)]

    def _outcome(self, results: Sequence[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        written = [inputs[index] for index in sorted(self.recording.written)]
        return [it.detach() for it in (*results, *written, *self.recorder.changed_tensors())]


def generators(device: torch.device) -> list[Tensor]:
    is_elsewhere = device.type not in ("cpu", "meta")
    return [
        torch.get_rng_state(),
        *([torch.get_device_module(device).get_rng_state(device)] if is_elsewhere else []),
    ]


def set_generators(device: torch.device, state: list[Tensor]) -> None:
    torch.set_rng_state(state[0])
    for own in state[1:]:
        torch.get_device_module(device).set_rng_state(own, device)
