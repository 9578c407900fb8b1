"""Chooses the networks of `[network]` and `[critic]`, and their memories."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlplug.contracts.settings import NetworkSettings
from rlplug.plugins.registry import Entry
from rlplug.recipe.checking import blame, inner_choice, table_settings
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Choice
from rlplug.system.errors import UserError, suggest

if TYPE_CHECKING:
    from rlplug.contracts.spaces import Spaces


def spaces_read(draft: Draft, spaces: "Spaces", *tables: str) -> "Spaces":
    """The parts that any of these tables' networks reads."""
    names: list[str] = []
    for table in tables:
        given = {key: it for key, it in draft.tables.get(table, {}).items() if key == "reads"}
        reads = table_settings(draft, table, NetworkSettings, given, {}).reads
        if reads is None and table == "network":
            return spaces
        with blame(draft, f"{table}.reads"):
            spaces.only(reads)
        names += reads or []
    return spaces.only(names)


def choose_network(
    draft: Draft,
    table: str,
    defaults: Mapping[str, Any],
    spaces: "Spaces | None",
    policy: Choice | None = None,
) -> Choice | None:
    """`[critic]` takes what it leaves out from the `policy`'s table. None if the spaces are needed."""
    given, usual = dict(draft.tables.get(table, {})), dict(defaults.get("network", {}))
    name = given.pop("name", None) or _implied_by_a_key(draft, given)
    if table == "network":
        name = name or usual.get("name")
    elif policy is None:
        return _check_keys(draft, table)
    elif name is None and "reads" not in given:
        name = policy.name
    if name is None and spaces is None:
        return _check_keys(draft, table)
    with blame(draft, f"{table}.name"):
        entry = draft.registry.find("network", str(name)) if name else None
    entry = entry or _best(draft, table, spaces)
    if policy is not None:
        shared = policy.settings.model_dump(
            include=None if entry == policy.entry else {*NetworkSettings.model_fields}
        )
        replaced = ("lstm", "memory") if given.keys() & {"lstm", "memory"} else ()
        usual |= {
            key: it
            for key, it in shared.items()
            if key not in replaced and not (key in given and isinstance(it, dict))
        }
    settings = table_settings(draft, table, entry.plugin.settings, given, {table: usual})
    if policy is not None and settings.normalize != policy.settings.normalize:
        with blame(draft, "critic.normalize"):
            raise UserError("cannot differ from network.normalize, since they may share their statistics")
    if not isinstance(settings, NetworkSettings) or not (settings.memory or settings.lstm):
        return Choice(entry, settings)
    memory, spelt = inner_choice(
        draft, f"{table}.memory", "memory", settings.memory or {"name": "lstm", "size": settings.lstm}
    )
    return Choice(entry, settings.model_copy(update={"memory": spelt} if settings.memory else {}), (memory,))


def _best(draft: Draft, table: str, spaces: Any) -> Entry:
    read = spaces_read(draft, spaces, table)
    with blame(draft, f"{table}.name"):
        return draft.registry.best("network", lambda it: it.suits(read) if it.suits else 0, str(read))


def _implied_by_a_key(draft: Draft, given: Mapping[str, Any]) -> str | None:
    """A network that needs a key of its own name, as `module` does, is chosen by that key."""
    plugins = (entry.plugin for entry in draft.registry.of_kind("network"))
    return next((it.name for it in plugins if it.name in given and it.name in it.settings.model_fields), None)


def _check_keys(draft: Draft, table: str) -> Any:
    """Finds a misspelt key before the environment, which decides the network, is built."""
    known = {key for entry in draft.registry.of_kind("network") for key in entry.plugin.settings.model_fields}
    for key in draft.tables.get(table, {}).keys() - known - {"name"}:
        with blame(draft, f"{table}.{key}"):
            raise UserError(f"unknown key. {suggest(key, known)}")
