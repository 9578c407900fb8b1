"""Reads Stable-Baselines3's files without running any of their code."""

import base64
import io
import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from rlplug import UserError

ARRAYS = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.zeros(1).__reduce__()[0]}
ARRAYS |= {"scalar": np.float64().__reduce__()[0], "_frombuffer": np.zeros(1).__reduce_ex__(5)[0]}


class Inert:
    """Stands for any other class or function in a pickle, and only keeps what it is given."""

    name: ClassVar[str]
    """As "module:attribute"."""

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        own = super().__new__(cls)
        own.arguments, own.state = arguments, {}
        return own

    arguments: tuple[Any, ...]
    state: Any

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ARRAYS:
            return ARRAYS[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (Inert,), {"name": f"{module}:{name}"})


def unpickle(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


class Model:
    def __init__(self, path: Path) -> None:
        path = path if path.exists() or not Path(f"{path}.zip").exists() else Path(f"{path}.zip")
        try:
            with zipfile.ZipFile(path) as archive:
                self.data: dict[str, Any] = json.loads(archive.read("data"))
                self.tensors = {
                    name.removesuffix(".pth"): torch.load(
                        io.BytesIO(archive.read(name)), "cpu", weights_only=True
                    )
                    for name in archive.namelist()
                    if name.endswith(".pth")
                }
            self.weights: dict[str, torch.Tensor] = self.tensors["policy"]
            self.policy_class, self.options = self["policy_class"], dict(self["policy_kwargs"])
        except Exception as error:
            raise UserError(
                f"{path} cannot be read as a Stable-Baselines3 model: {type(error).__name__}: {error}"
            ) from None

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        is_pickled = isinstance(value, dict) and ":serialized:" in value
        return unpickle(base64.b64decode(value[":serialized:"])) if is_pickled else value


def read_statistics(path: Path) -> dict[str, Any]:
    """The attributes of a saved `VecNormalize`."""
    try:
        found = unpickle(path.read_bytes())
        if not found.name.endswith(":VecNormalize"):
            raise TypeError(f"it holds a {found.name}")
        return dict(found.state)
    except Exception as error:
        raise UserError(f"{path} cannot be read as a VecNormalize: {type(error).__name__}: {error}") from None
