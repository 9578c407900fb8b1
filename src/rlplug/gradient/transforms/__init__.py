"""`env.transforms`: TorchRL's transforms between an environment and an algorithm."""
