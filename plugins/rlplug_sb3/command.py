from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rlplug import PluginOption, SetOption, UserError, adopt, parse_assignment, say


def import_model(
    model: Annotated[Path, typer.Argument(help="The .zip of a PPO, A2C, DQN, SAC or TD3 model.")],
    env: Annotated[str, typer.Option(metavar="ID", help="The environment that it was trained on.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The new run folder.")],
    normalize: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What VecNormalize.save wrote.")
    ] = None,
    assignments: SetOption = None,
    files: PluginOption = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Import the features extractor that the file names.")
    ] = False,
) -> None:
    """Make a run folder of a Stable-Baselines3 model, to evaluate, export or train further."""
    from rlplug_sb3.files import Model, read_statistics
    from rlplug_sb3.recipe import recipe_of
    from rlplug_sb3.weights import agent_state

    saved, statistics = Model(model), read_statistics(normalize) if normalize else {}
    # An off-policy model has a raw last observation in any case, and so does not show it.
    if not normalize and saved.data.get("_last_original_obs") and "buffer_size" not in saved.data:
        raise UserError(f"{model} was trained behind a VecNormalize. Pass its file with --normalize.")
    try:
        recipe = recipe_of(saved, statistics, trust)
    except UserError as error:
        raise UserError(f"{model}: {error}") from None
    overrides = {"env.id": env} | dict(map(parse_assignment, assignments or []))
    run = adopt(recipe, partial(agent_state, saved, statistics), overrides, out=out, plugins=files or [])
    say(f"Wrote {out}. Its evaluated return is {run.score:,.2f}.")
    say(f"To train it further: rlplug resume {out} --set run.steps={2 * recipe['run']['steps']}")
