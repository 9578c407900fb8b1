"""What the fork server imports once, so that no run has to."""

import gc

import rlplug

gc.disable()  # searching torch's million objects for cycles would take seconds
rlplug.preload()
gc.freeze()  # and in a child it would copy their pages
gc.enable()
