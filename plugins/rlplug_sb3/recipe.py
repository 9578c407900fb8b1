"""The recipe whose agent has a model's layers, and that goes on with its settings."""

from typing import Any

from rlplug import UserError
from rlplug_sb3.files import Inert, Model

FAMILIES = {"common": "a2c", "dqn": "dqn", "sac": "sac", "td3": "td3"}
SAME = {
    "gamma": "gamma",
    "gae_lambda": "gae_lambda",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "max_grad_norm": "max_grad_norm",
    "n_epochs": "epochs",
    "batch_size": "batch_size",
    "policy_delay": "policy_delay",
    "target_policy_noise": "target_noise",
    "target_noise_clip": "target_noise_clip",
}
WITHOUT_EFFECT_ON_ACTIONS = {
    "optimizer_class",
    "optimizer_kwargs",
    "ortho_init",
    "log_std_init",
    "net_arch",
    "use_expln",
}
CARRIED_OVER = {"activation_fn", "normalize_images", "share_features_extractor", "n_critics", "use_sde"}
CARRIED_OVER |= {"features_extractor_class", "features_extractor_kwargs"}
LAYERS = {
    "ppo": ("mlp_extractor.policy_net.", "mlp_extractor.value_net."),
    "a2c": ("mlp_extractor.policy_net.", "mlp_extractor.value_net."),
    "dqn": ("q_net.q_net.",),
    "sac": ("actor.latent_pi.", "critic.qf0."),
    "td3": ("actor.mu.", "critic.qf0."),
}


def algorithm_of(model: Model) -> str:
    name: str = getattr(model.policy_class, "name", "")
    package, family, *_ = [*name.partition(":")[0].split("."), "", ""]
    if package != "stable_baselines3" or family not in FAMILIES:
        own = "is from " + str(model.data["policy_class"].get("__module__"))
        raise UserError(
            f"Its policy {own}. Only Stable-Baselines3's own PPO, A2C, DQN, SAC and TD3 can be imported."
        )
    if model.data.get("use_sde"):
        raise UserError("It was trained with use_sde, which rlplug lacks.")
    for key in model.options.keys() - WITHOUT_EFFECT_ON_ACTIONS - CARRIED_OVER:
        if model.options[key]:
            raise UserError(f"Its policy_kwargs have {key}, which cannot be carried over.")
    return "ppo" if "clip_range" in model.data else FAMILIES[family]


def layers_of(model: Model, prefix: str) -> list[str]:
    """The names of the linear layers under a prefix, in order."""
    names = [
        key.removesuffix(".weight")
        for key in model.weights
        if key.startswith(prefix) and key.endswith(".weight")
    ]
    return [it for it in names if model.weights[f"{it}.weight"].ndim == 2]


def recipe_of(model: Model, statistics: dict[str, Any], trust: bool) -> dict[str, Any]:
    name, data = algorithm_of(model), model.data
    settings = {"name": name} | {
        ours: data[key] for key, ours in SAME.items() if type(data.get(key)) in (int, float)
    }
    optimizer = next(it for key, it in model.tensors.items() if key.endswith("optimizer"))
    settings |= {
        "lr": max(optimizer["param_groups"][0]["lr"], 1e-5),
        "normalize_rewards": bool(statistics.get("norm_reward")),
    }
    recipe = {
        "algorithm": settings | _own_settings(name, model),
        "env": {"num_envs": data["n_envs"]},
        "run": {"defaults": "plain", "steps": max(data["num_timesteps"], 1)},
        "runner": {"name": "sync"},
    }
    if "buffer_size" in data:
        recipe["buffer"] = {"capacity": min(data["buffer_size"], 100_000)}
    for table, prefix in zip(("network", "critic"), LAYERS[name], strict=False):
        layers = layers_of(model, prefix)[: None if prefix.startswith(("mlp_", "actor.latent")) else -1]
        hidden = [model.weights[f"{it}.weight"].shape[0] for it in layers]
        recipe[table] = _network(name, model, statistics, trust) | {"hidden": hidden}
    if name == "sac":
        recipe["algorithm"].pop("entropy_weight", None)
    return recipe


def _own_settings(name: str, model: Model) -> dict[str, Any]:
    data = model.data
    if name in ("ppo", "a2c"):
        own = {"segment_steps": data["n_steps"], "value_weight": data["vf_coef"] or 1e-9}
        if name == "a2c":
            return own | {"optimizer": "rmsprop", "square_decay": 0.99, "optimizer_eps": 1e-5}
        schedule = getattr(model["clip_range"], "state", {})
        schedule = getattr(schedule.get("value_schedule"), "state", {}) if isinstance(schedule, dict) else {}
        clip = schedule.get("val", 0.2) if isinstance(schedule, dict) else 0.2
        return own | {"clip": clip, "normalize_advantages": data["normalize_advantage"]}
    frequency = model["train_freq"].arguments[0]
    period = frequency * data["n_envs"] / data["gradient_steps"] if data["gradient_steps"] > 0 else 1
    own = {"steps_per_update": period, "learning_starts": 1000, "n_step": data.get("n_steps", 1)}
    if name == "dqn":
        epsilon = dict.fromkeys(
            ("epsilon_start", "epsilon_end", "evaluation_epsilon"), data["exploration_final_eps"]
        )
        return own | epsilon | {"target_period": data["target_update_interval"]}
    own["target_rate"] = data["tau"]
    if name == "td3":
        return own
    variables = model.tensors["pytorch_variables"]
    is_learned = "log_ent_coef" in variables
    temperature = variables["log_ent_coef"].exp() if is_learned else variables["ent_coef_tensor"]
    return own | {
        "temperature": max(temperature.item(), 1e-8),
        "learn_temperature": is_learned,
        "anchor_steps": 5000,
    }


def _network(name: str, model: Model, statistics: dict[str, Any], trust: bool) -> dict[str, Any]:
    options, usual = model.options, "Tanh" if name in ("ppo", "a2c") else "ReLU"
    activation = getattr(options.get("activation_fn"), "name", f"torch.nn.modules.activation:{usual}")
    if not activation.startswith("torch.nn.modules.activation:") or isinstance(
        options.get("activation_fn"), Inert
    ):
        raise UserError(f"Its activation_fn is {activation}, and no class of torch.nn.")
    network = {
        "name": "sb3",
        "activation": activation.partition(":")[2],
        "scales_images": options.get("normalize_images", True),
    }
    extractor = options.get("features_extractor_class")
    if extractor is not None and not extractor.name.startswith("stable_baselines3.common.torch_layers:"):
        if isinstance(extractor, Inert):
            raise UserError("Its features_extractor_class was defined in a script, and cannot be imported.")
        if not trust:
            raise UserError(
                f"Its features extractor is {extractor.name}. Pass --trust to import and run that."
            )
        network["extractor"] = {"name": extractor.name, **options.get("features_extractor_kwargs", {})}
    elif widths := [it.shape[0] for key, it in model.weights.items() if key.endswith(".linear.0.weight")]:
        network["cnn_features"] = widths[0]
    if statistics.get("norm_obs"):
        parts = statistics["obs_rms"]
        network |= {
            "standardised": list(parts) if isinstance(parts, dict) else ["observation"],
            "clip": statistics["clip_obs"],
        }
    return network
