"""The registries map each key's ids to its stored arrays, programs and models."""
