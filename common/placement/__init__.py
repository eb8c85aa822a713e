"""Pure functions that choose devices."""
