"""Hooks, the records that they return, and the registry of installed plugins."""
