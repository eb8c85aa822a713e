"""`microgpu doctor`: checks that only read, and a support archive."""
