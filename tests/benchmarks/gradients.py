"""Checks that, on one batch and with the same weights, rlplug's PPO and A2C gradients are SB3's."""

import sys
from contextlib import closing

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import rlplug
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare

ENVS, STEPS, TOLERANCE = 4, 40, 1e-4


def pairs(policy, theirs):
    """Each of our parameters with SB3's."""
    trunks, actor, critic = policy
    head = actor[0]
    layers = [
        (trunks[0].network, theirs.mlp_extractor.policy_net),
        (trunks[1].network, theirs.mlp_extractor.value_net),
        (getattr(head, "linear", None) or head.mean, theirs.action_net),
        (critic, theirs.value_net),
    ]
    found = [pair for a, b in layers for pair in zip(a.parameters(), b.parameters(), strict=True)]
    return found + ([(head.log_scale, theirs.log_std)] if hasattr(theirs, "log_std") else [])


def fill(buffer, batch):
    """As SB3's own collection does, with the value after a time limit added to the reward."""
    after = batch["next"]
    rewards = after["reward"] + 0.99 * after["state_value"] * (after["truncated"] & ~after["terminated"])
    log_probs = batch.get("action_log_prob", torch.zeros(batch.shape))
    for t in range(STEPS):
        arrays = (
            batch["observation"][:, t],
            batch["action"][:, t],
            rewards[:, t, 0],
            batch["is_init"][:, t, 0],
        )
        buffer.add(*map(np.asarray, arrays), batch["state_value"][:, t], log_probs[:, t])
    buffer.compute_returns_and_advantage(after["state_value"][:, -1], after["done"][:, -1, 0].numpy())


def difference(name, env_id):
    ours = {"name": name, "segment_steps": STEPS, "gae_lambda": 0.9, "entropy_weight": 0.02}
    ours |= {"optimizer": "sgd", "momentum": 0, "max_grad_norm": 0}
    theirs = {"n_steps": STEPS, "gae_lambda": 0.9, "ent_coef": 0.02, "max_grad_norm": 1e9, "device": "cpu"}
    if name == "ppo":
        ours |= {"epochs": 1, "batch_size": ENVS * STEPS}
        theirs |= {"n_epochs": 1, "batch_size": ENVS * STEPS}
    env = {"id": env_id, "num_envs": ENVS, "max_episode_steps": 17}
    tables = {"algorithm": ours, "env": env, "trainer": {"accelerator": "cpu"}, "run": {"steps": 1}}
    model = getattr(sb3, name.upper())("MlpPolicy", make_vec_env(env_id, ENVS), **theirs)
    model.set_logger(Logger(None, []))
    with closing(prepare(read_draft(tables)).setup.make_learner(rlplug.Team())) as learner:
        batch, update = learner.collector.collect(), learner.updates[0]
        if name == "ppo":  # so that some ratios are clipped
            update.weights.add_(0.1 * torch.randn_like(update.weights))
        parameters = pairs(learner.algorithm.policy, model.policy)
        for own, other in parameters:
            other.data.copy_(own)
        fill(model.rollout_buffer, batch)
        model.train()
        learner.algorithm.learn(batch, learner)
    flat = update.state.mean
    own = torch.cat([flat[it.storage_offset() :][: it.numel()] for it, _ in parameters])
    other = torch.cat([it.grad.flatten() for _, it in parameters])
    # By the worst parameter, or the critic's large gradient would hide the actor's.
    sizes = [it.numel() for it, _ in parameters]
    return max((a - b).norm() / b.norm() for a, b in zip(own.split(sizes), other.split(sizes), strict=True))


if __name__ == "__main__":
    print("| Algorithm | Environment | Largest relative difference from SB3's gradient |\n|---|---|---|")
    cases = [(name, env_id) for name in ("a2c", "ppo") for env_id in ("CartPole-v1", "Pendulum-v1")]
    differences = [difference(*case) for case in cases]
    for (name, env_id), found in zip(cases, differences, strict=True):
        print(f"| {name} | {env_id} | {found:.1e} |")
    sys.exit("The gradients differ." if max(differences) > TOLERANCE else 0)
