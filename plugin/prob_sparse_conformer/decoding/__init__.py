"""Decoders: a batch of encoder output in, token ids with times out. None needs a toolkit."""

DECODERS = ("auto", "ctc", "beam", "transducer", "paraformer")
