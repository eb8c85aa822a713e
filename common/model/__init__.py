"""Frozen records, and no I/O."""
