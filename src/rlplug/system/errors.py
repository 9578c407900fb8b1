"""Errors that the command line reports without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

secrets_read: dict[str, str] = {}
"""The values of the environment variables that a recipe has named, with what to show in their place."""


def without_secrets(message: str) -> str:
    """An environment's own error may quote its arguments."""
    for secret, name in secrets_read.items():
        if len(secret) > 3:
            message = message.replace(secret, name).replace(repr(secret)[1:-1], name)
    return message


class UserError(Exception):
    """Bad input, found before training. `key` is the recipe key at fault, such as "env.id"."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(without_secrets(message))
        self.key = key


class TrainingError(Exception):
    """A run failed, and the message says all that is known about why."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class Stopped(BaseException):
    """A signal ended a run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal


def suggest(word: str, choices: Iterable[str], listed: int = 12) -> str:
    """A sentence that offers the nearest choice or, if none is near, up to `listed` choices."""
    spellings = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    if 0 < len(spellings) <= listed:
        return f"Choose from: {', '.join(sorted(spellings.values()))}."
    return ""
