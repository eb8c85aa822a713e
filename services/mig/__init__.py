"""The worker: resolves the config and decides what is held."""
