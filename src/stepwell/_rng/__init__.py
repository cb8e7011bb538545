"""Random generators: `state` saves and restores them, and `mt19937` reads two kinds quickly."""
