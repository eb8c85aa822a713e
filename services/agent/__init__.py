"""Starts the node services and keeps them running."""
