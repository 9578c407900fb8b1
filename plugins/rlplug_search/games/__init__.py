"""Two-player games: their rules, and the environment that plays them against an opponent."""
