"""Our encoder, loading and searches, as ESPnet expects them."""
