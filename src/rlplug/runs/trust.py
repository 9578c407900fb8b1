"""Tells the runs that this user made from those of others, by a signature with a key of the user's own.

A file's owner says nothing: whoever downloads a run owns its files.
"""

import hmac
import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any

from platformdirs import user_config_path

from rlplug.system.errors import UserError


def sign(content: bytes) -> str:
    return hmac.new(_key(), content, "sha256").hexdigest()


def signature(checkpoint: dict[str, Any]) -> str:
    """Covers all in a checkpoint that can name code."""
    return sign(json.dumps([checkpoint["recipe"], checkpoint.get("plugin_files")], default=repr).encode())


def is_own(checkpoint: dict[str, Any]) -> bool:
    return checkpoint.get("signature") == signature(checkpoint)


def refuse(run: object, code: Iterable[str]) -> None:
    """For a run that is not trusted: raises if it names any code."""
    if names := ", ".join(map(repr, code)):
        raise UserError(
            f"{run} was not made by you on this machine, and opening it would run code that it names: "
            f"{names}. If you trust its author, pass --trust (in Python, trust=True)."
        )


def _key() -> bytes:
    path = user_config_path("rlplug") / "key"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linked once whole, since jobs that start together all come here. Only its owner can read it.
            with NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
                file.write(secrets.token_bytes(32))
                os.link(file.name, path)
        return path.read_bytes()
    except OSError:  # with no home to keep a key in, no run counts as one's own
        return secrets.token_bytes(32)
