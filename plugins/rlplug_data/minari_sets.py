"""Reads and writes Minari's data sets, with Minari."""

import os
import re
from collections.abc import Iterable
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rlplug import DataSource, Experience, Spaces, UserError, leaves_of, nest
from rlplug_data.episodes import KEY, Episodes, encode

try:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
except ModuleNotFoundError:
    raise UserError('Minari data sets need the data extra. Run: pip install "minari[hdf5,arrow]"') from None

MASK = "action_mask"


class MinariSource(DataSource):
    def spaces(self) -> Spaces:
        storage = self._open()
        first: Any = next(iter(storage.get_episodes(range(min(storage.total_episodes, 1)))), {})
        is_masked = MASK in (first.get("infos") or {}) or MASK in getattr(
            storage.observation_space, "spaces", ()
        )
        return Spaces(storage.observation_space, storage.action_space, masked=is_masked)

    def read(self, spaces: Spaces) -> Experience:
        storage = self._open()
        if differences := Spaces(storage.observation_space, storage.action_space).differences(spaces):
            raise UserError(f"does not fit the environment: {'; '.join(differences)}", KEY)
        try:
            episodes = [
                it for it in storage.get_episodes(range(storage.total_episodes)) if len(it["rewards"])
            ]
        except (OSError, KeyError, ValueError) as error:
            raise UserError(f"is damaged: {type(error).__name__}: {error}", KEY) from error
        if not episodes:
            raise UserError("holds no episodes", KEY)
        lengths = np.array([len(it["rewards"]) for it in episodes])

        def joined(field: str, path: tuple[Any, ...], added: int) -> Any:
            parts = [reduce(getitem, path, it[field]) for it in episodes]
            for episode, part, length in zip(episodes, parts, lengths, strict=True):
                if len(part) != length + added:
                    raise UserError(
                        f"episode {episode['id']} has {length} rewards and {len(part)} {field}", KEY
                    )
            return np.concatenate(parts)

        def place(sizes: Any, row: int) -> str:
            index = int(sizes.cumsum().searchsorted(row, "right"))
            return f"episode {episodes[index]['id']}, step {row - sizes[:index].sum()}"

        has_masks = spaces.masked and all(MASK in (it["infos"] or {}) for it in episodes)
        return encode(
            Episodes(
                {path: joined("observations", path, 1) for path, _ in spaces.leaves},
                {path: joined("actions", path, 0) for path, *_ in spaces.actions.parts},
                joined("rewards", (), 0),
                lengths,
                np.array([it["terminations"][-1] for it in episodes], bool),
                partial(place, lengths + 1),
                partial(place, lengths),
                joined("infos", (MASK,), 1) if has_masks else None,
            ),
            spaces,
        )

    def _open(self) -> Any:
        given = Path(self.settings.path).expanduser()
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
        folders = given / "data", given, given.parent, root / given / "data"
        found = [
            it
            for it in folders
            if (it / "metadata.json").is_file() and (it != given.parent or given.is_file())
        ]
        if not found:
            raise UserError(
                f"{given} is no Minari data set, here or in {root}, and no .csv or .parquet file", KEY
            )
        try:
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(found[0]).keys():
                raise UserError(
                    "does not state its spaces, and Minari would run the environment that it names", KEY
                )
            return MinariStorage.read(found[0])
        except (OSError, KeyError, ValueError, AssertionError, NotImplementedError) as error:
            raise UserError(f"cannot be read: {type(error).__name__}: {error}", KEY) from error


def write(folder: Path, name: str, episodes: Iterable[Any]) -> list[float]:
    """Takes what `rlplug.play` gives, and returns the episodes' returns. Images stay as they are."""
    storage, returns = None, []
    for played in episodes:
        spaces, count = played.spaces, len(played.rewards)
        if spaces.sets:
            raise UserError("Minari cannot store an observation that holds a Sequence.")
        if storage is None:
            storage = MinariStorage.new(
                folder / "data", spaces.observation_space, spaces.action_space, jpeg_encoding=False
            )
            name = re.sub(r"[^-\w]", "-", name, flags=re.ASCII)
            named = name if re.search(r"-v\d+$", name) else f"{name}-v0"
            storage.update_metadata({"dataset_id": named, "minari_version": minari.__version__})
        is_last = np.arange(count) == count - 1
        buffer = EpisodeBuffer(
            seed=played.seed,
            observations=_columns(spaces.observation_space, played.observations),
            actions=_columns(spaces.action_space, played.actions),
            rewards=played.rewards,
            terminations=list(is_last & played.terminated),
            truncations=list(is_last & (not played.terminated)),
            infos={MASK: np.array(played.masks)} if played.masks else {},
        )
        storage.update_episodes([buffer])
        returns.append(sum(played.rewards))
    return returns


def _columns(space: Any, rows: list[Any]) -> Any:
    parts = {}
    for path, leaf in leaves_of(space):
        values = [reduce(getitem, path, it) for it in rows]
        is_text = isinstance(leaf, gym.Text)
        parts[path] = (
            values if is_text else np.array([np.reshape(it, leaf.shape) for it in values], leaf.dtype)
        )
    return nest(space, parts)
