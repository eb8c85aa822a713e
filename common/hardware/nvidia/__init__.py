"""The backend for NVIDIA GPUs, on NVML."""
