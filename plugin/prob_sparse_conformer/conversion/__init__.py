"""Write a model as a self-contained directory for ESPnet or FunASR, and publish it."""
