"""The implementations of `AttentionBackend`, one module for each."""
