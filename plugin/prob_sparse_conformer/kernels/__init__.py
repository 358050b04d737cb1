"""All kernel code, and nothing else."""
