"""From a TOML file to validated settings, without importing torch."""
