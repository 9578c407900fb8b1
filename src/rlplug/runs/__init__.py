"""The run folder: writing it, reading it, migrating it and trusting it."""
