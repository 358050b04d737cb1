"""The Triton path of inference on a GPU, and training steps that are replayed as CUDA graphs."""
