"""The host's gradient learner: collect, learn, update. All of rlplug's speed is made here."""
