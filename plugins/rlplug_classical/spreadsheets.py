"""Names in CSV files, and writing such files."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from rlplug import as_text


def folded(name: str) -> str:
    """The same for all ways to type a name, and for the form in which a run writes it."""
    return unicodedata.normalize("NFC", as_text(name)).casefold()


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    pending = chain([header], rows)
    while piece := list(islice(pending, 1000)):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(piece)
        yield text.getvalue().encode()
