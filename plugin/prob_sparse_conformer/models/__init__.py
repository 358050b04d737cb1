"""Find a model on disk or in a hub, read its config, and load its weights strictly."""
