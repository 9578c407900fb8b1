"""Environments that are transition tables."""
