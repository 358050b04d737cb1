"""Kernels for NVIDIA GPUs. Import them only where Triton is installed."""
