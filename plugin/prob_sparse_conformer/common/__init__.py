"""What every other package may use: checks of settings, progress bars, slices and memory."""
