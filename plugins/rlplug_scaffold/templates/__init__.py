"""Packages that `rlplug new` copies, with the new name in place of each spelling of "new name"."""
