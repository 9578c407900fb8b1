"""The `rlplug` command."""
