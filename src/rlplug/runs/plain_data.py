"""What a checkpoint can hold: all that `torch.load(weights_only=True)` reads, and NumPy arrays and dates."""

from collections import Counter, OrderedDict
from copy import copy
from datetime import date, datetime, time
from typing import Any

import numpy as np
import torch

from rlplug.system.errors import TrainingError

KIND = "rlplug:kind"
"""Marks a table that stands for a value which torch's safe loader would refuse."""
TIMES: dict[str, Any] = {"date": date, "datetime": datetime, "time": time}
LEAVES = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}


def pack(value: Any, where: str = "state") -> Any:
    """Raises for a value that could not be read back."""
    kind = type(value)
    if kind in LEAVES or kind in (torch.Tensor, torch.nn.Parameter):
        return value
    if kind in (list, tuple, set):
        return kind(item if type(item) in LEAVES else pack(item, f"{where}[...]") for item in value)
    if kind in (dict, OrderedDict, Counter):
        (packed := copy(value)).clear()  # a copy keeps the `_metadata` of a module's state
        for key, item in value.items():
            packed[pack(key, where)] = pack(item, f"{where}[{key!r}]")
        return packed
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        return value.item()
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return {KIND: "array", "value": torch.from_numpy(value.copy())}
    if kind in TIMES.values():
        return {KIND: kind.__name__, "value": value.isoformat()}
    raise TrainingError(
        f"{where} cannot be saved: it is a {kind.__name__}, and a checkpoint holds only tensors, NumPy "
        "arrays of numbers, and Python's numbers, text, lists, tuples, sets and dicts."
    )


def unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(item if type(item) in LEAVES else unpack(item) for item in value)
    if not isinstance(value, dict):
        return value.item() if isinstance(value, np.generic) else value
    if kind := value.get(KIND):
        return value["value"].numpy() if kind == "array" else TIMES[kind].fromisoformat(value["value"])
    for key, item in value.items():
        value[key] = unpack(item)
    return value
