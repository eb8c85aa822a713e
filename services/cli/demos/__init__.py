"""`microgpu demo`: real agents and real Redis, on simulated GPUs and stand-in kubelets."""
