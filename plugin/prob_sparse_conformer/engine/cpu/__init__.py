"""What makes the encoder fast on a CPU. It changes how layers compute, not what they compute."""
