"""Tells the outside how the node is."""
