"""Our encoder, loading and searches, as FunASR expects them."""
