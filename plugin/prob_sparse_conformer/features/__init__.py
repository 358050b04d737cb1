"""From samples to the normalised features that an encoder takes."""
