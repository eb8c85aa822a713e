"""Settings from flags and variables, and the config file."""
