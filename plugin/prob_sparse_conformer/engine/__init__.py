"""Runs the modules of `modeling` on a device: prepares their weights, and schedules the work."""
