"""Short runs of every gradient algorithm, with images, normalisers and other switches on."""

import numpy as np
from gymnasium import spaces

IMAGE = spaces.Box(0, 255, (40, 40, 3), np.uint8)
BOTH = spaces.Dict(eye=IMAGE, speed=spaces.Box(-1, 1, (2,)))
EARLY = {"learning_starts": 16, "batch_size": 16}
ALGORITHMS = {
    "a2c": {"lr_schedule": "linear"},
    "ppo": {"segment_steps": 8, "batch_size": 16, "epochs": 2, "clip_schedule": "linear"},
    "reinforce": {"segment_steps": 4},
    "acer": {"learning_starts": 16, "segment_steps": 4},
    "dqn": EARLY | {"target_period": 16, "pop_art_rate": 0.1},
    "rainbow": EARLY | {"target_period": 16},
    "sac": EARLY | {"steps_per_update": 4},
    "td3": EARLY | {"steps_per_update": 4},
}
EXAMPLES = "rlplug_gymnasium.examples"
PPO = {"name": "ppo", "segment_steps": 8, "batch_size": 16, "epochs": 1}
DQN, SAC = EARLY | {"name": "dqn"}, EARLY | {"name": "sac", "steps_per_update": 4}
FEATURES = {
    "text, sets and mixed actions": {"algorithm": PPO, "env__id": f"{EXAMPLES}:Depot"},
    "a module": {
        "algorithm": PPO,
        "env__id": f"{EXAMPLES}:SplitCartPole",
        "network__module": f"{EXAMPLES}:Encoder",
    },
    "a critic and a memory": {
        "algorithm": PPO,
        "env__id": f"{EXAMPLES}:SplitCartPole",
        "network": {"reads": ["position"], "memory": "gru"},
        "critic__reads": ["position", "velocity"],
    },
    "dqn with a memory": {"algorithm": DQN | {"sequence_steps": 4}, "network__memory": "gru"},
    "sac with a memory": {
        "algorithm": SAC | {"sequence_steps": 4},
        "env__id": "Pendulum-v1",
        "network__memory": "gru",
    },
    "hindsight": {"algorithm": DQN, "env__id": f"{EXAMPLES}:BitFlipping", "buffer__name": "hindsight"},
    "add-ons": {
        "algorithm": DQN | {"addons": ["rnd", "random-shift"]},
        "env": {"id": "ALE/Pong-v5", "screen_size": 42},
        "buffer__capacity": 100,
    },
    "a simulator on tensors": {"algorithm": PPO, "env": {"id": "batched_envs:Pendulums", "num_envs": 4}},
}
