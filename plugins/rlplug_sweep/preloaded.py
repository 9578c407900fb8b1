"""What the fork server imports once, so that no run has to."""

import gc

from rlplug import preload

gc.disable()  # searching torch's million objects for cycles would take seconds
preload()
gc.freeze()  # and in a child it would copy their pages
gc.enable()
