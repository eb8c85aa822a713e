"""Owns the MPS control daemons. It runs apart, so that an agent upgrade ends no CUDA client."""
