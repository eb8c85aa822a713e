"""One package for each process. They talk through Redis and never import one another."""
