"""Any environment written for Gymnasium, PettingZoo or TorchRL."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from rlplug import (
    EnvironmentPlugin,
    Named,
    SeveralAgentsSettings,
    UserError,
    as_table,
    hookimpl,
    shareable,
    variables_in,
)

RLPLUG_API = 1


class GymnasiumSettings(SeveralAgentsSettings):
    coordinator = "rlplug_gymnasium.agents.learner:Groups"

    id: str
    """A registered id; "my_module:MyEnv-v0" to import the module first, also from the current folder; or
    "my_module:MyEnv" for a class or function that makes the environment or, if it takes `num_envs`, a
    batch of them. "envpool:CartPole-v1" is EnvPool's."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment. `{ env = "NAME" }` stands for an environment variable."""
    max_episode_steps: PositiveInt | None = None
    """A time limit in place of the registered one."""
    wrappers: list[Named] = Field(default_factory=list)
    """Innermost first: a name in `gymnasium.wrappers`, a "my_module:MyWrapper", or a table with such a
    `name` and the wrapper's arguments."""
    action_masks: bool = True
    """Obey a mask in info["action_mask"], in the observation's "action_mask" or from `action_masks()`."""
    log_info: list[str] = Field(default_factory=lambda: ["is_success"])
    """Keys of `info` whose values at the end of an episode are logged."""
    subprocess: bool = False
    """Give each copy a process of its own. It pays when a step takes over a millisecond."""
    vectorized: bool = False
    """Use a registered id's own batched form, which steps all copies in one call."""
    autoreset: Literal["next-step", "same-step", "disabled"] | None = None
    """When a batched simulator restarts an episode that has ended, if its metadata does not say."""
    self_play: bool | None = None
    """With several agents: each copy trains one side against past selves. Default: true if random play
    shows a zero-sum game."""
    opponent: str | list[str] | None = None
    """Whom self-play is evaluated against: "random", a run folder, a "my_module:function", or a list."""
    own_normalizers: bool = False
    """Accept a wrapper that normalises with running statistics, though a saved agent will lack them."""

    as_before = {"own_normalizers": True}  # noqa: RUF012

    @property
    def opponents(self) -> list[str]:
        return [self.opponent] if isinstance(self.opponent, str) else self.opponent or ["random"]

    @staticmethod
    def sides(groups: list[list[Any]]) -> list[list[Any]]:
        """Under self-play, of the groups that learn: each group or, if there is only one, each agent."""
        return groups if len(groups) > 1 else [[agent] for agent in groups[0]]

    def rows(self, name: str) -> int:
        groups = {key: it.agents or [] for key, it in (self.agent_groups or {}).items() if not it.policy}
        if not self.self_play:
            return super().rows(name)
        sides = self.sides(list(groups.values()))
        if self.num_envs < len(sides):
            raise UserError(f"should be at least {len(sides)}, a copy for each side", "env.num_envs")
        whole, rest = divmod(self.num_envs, len(sides))
        return sum(len(it) * (whole + (at < rest)) for at, it in enumerate(sides) if it[0] in groups[name])

    def preprocessing(self) -> list[str]:
        tables = shareable("env.wrappers", list(map(as_table, self.wrappers)), True)
        arguments = ("".join(f", {key}={it[key]!r}" for key in it if key != "name") for it in tables)
        return [f"{it['name']}(env{own})" for it, own in zip(tables, arguments, strict=True)]

    def may_change(self, key: str) -> bool:
        return key in ("log_info", "opponent")

    def bytes_per_copy(self) -> int:
        return 50_000_000 if self.subprocess else super().bytes_per_copy()

    def named_code(self) -> list[str]:
        """Arguments count too, since some environments pass one on to `gymnasium.make`."""
        variables = [f"${name}" for name in variables_in([self.wrappers, *self.kwargs.values()])]
        policies = [it.policy for it in (self.agent_groups or {}).values()]
        texts = _strings([self.id, self.wrappers, self.kwargs, policies, self.opponent])
        return [text for text in texts if ":" in text] + variables


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)
        ]
    return [value] if isinstance(value, str) else []


def _metrics(settings: GymnasiumSettings) -> list[str]:
    names = [f"{prefix}info_{key}" for prefix in ("", "eval_") for key in settings.log_info]
    return names + ["*_of_*", "eval_*"] * bool(settings.agent_groups)


def _any_id(env_id: str) -> int:
    return 1


@hookimpl
def rlplug_environments() -> Iterator[EnvironmentPlugin]:
    yield EnvironmentPlugin(
        name="gymnasium",
        summary="Any environment for Gymnasium, PettingZoo or TorchRL, single or batched",
        settings=GymnasiumSettings,
        implementation="rlplug_gymnasium.environment:GymnasiumSource",
        suits=_any_id,
        metrics=_metrics,
        trial={"env.id": "CartPole-v1"},
    )
