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
