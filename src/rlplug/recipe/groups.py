"""The recipes of the groups of agents in one environment."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlplug.contracts.settings import STATE
from rlplug.recipe.checking import blame
from rlplug.recipe.files import Draft
from rlplug.recipe.model import Recipe
from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from rlplug.contracts.spaces import Spaces

TABLES = ("algorithm", "network", "critic", "buffer")


def reads_state(draft: Draft) -> bool:
    """Whether any critic does."""
    groups = draft.tables.get("env", {}).get("agent_groups")
    owners = [draft.tables, *(groups.values() if isinstance(groups, Mapping) else ())]
    critics = [it.get("critic") for it in owners if isinstance(it, Mapping)]
    reads = [it.get("reads") for it in critics if isinstance(it, Mapping)]
    return any(it == STATE or (isinstance(it, list) and STATE in it) for it in reads)


def with_groups(draft: Draft, recipe: Recipe, spaces: "Spaces", validate: Callable[..., Recipe]) -> Recipe:
    """Each group's table comes to hold what was given for it, and what else differs from the run's tables."""
    settings, shared, recipes = recipe.env.settings, recipe.tables(), {}
    groups = dict(settings.agent_groups)
    for name, own_spaces in spaces.groups.items():
        given = {table: getattr(groups[name], table) or {} for table in TABLES}
        with blame(draft):
            own = _draft_of_group(draft, name, given, settings.rows(name))
        if settings.state and "reads" not in own.tables.get("network", {}):
            parts = dict.fromkeys(str(path[0]) for path, _ in own_spaces.leaves if path[0] != STATE)
            own.override("network.reads", list(parts), own.source)
        recipes[name] = validate(own, own_spaces)
        if recipes[name].collector is None:
            with blame(own, "algorithm.name"):
                raise UserError("should be a gradient algorithm, since the environment has several agents")
        tables = {}
        for table, keys in recipes[name].tables().items():
            usual = shared.get(table, {}) if _is_like(shared, recipes[name].tables(), table) else {}
            tables[table] = {
                key: it for key, it in keys.items() if key in given.get(table, ()) or usual.get(key) != it
            }
        groups[name] = groups[name].model_copy(update={table: tables.get(table) or None for table in TABLES})
    env = replace(recipe.env, settings=settings.model_copy(update={"agent_groups": groups}))
    return replace(recipe, env=env, groups=recipes)


def _draft_of_group(draft: Draft, name: str, given: Mapping[str, Any], rows: int) -> Draft:
    own = replace(draft, tables=deepcopy(draft.tables), origins=dict(draft.origins))
    own.tables["env"]["num_envs"] = rows
    for table in TABLES:
        if not _is_like(draft.tables, given, table):
            own.tables.pop(table, None)
        if given[table]:
            own.merge({table: given[table]}, f"{draft.origin('env.agent_groups')}, group {name}")
    return own


def _is_like(shared: Mapping[str, Any], own: Mapping[str, Any], table: str) -> bool:
    """A table that names another plugin takes nothing over, nor does one that is for another algorithm."""
    for it in (table, *["algorithm"] * (table in ("critic", "buffer"))):
        usual = shared.get(it, {}).get("name")
        if usual and str((own.get(it) or {}).get("name", usual)).lower() != str(usual).lower():
            return False
    return True
