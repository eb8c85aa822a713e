"""Speaks the device plugin API, with one socket for each resource."""
