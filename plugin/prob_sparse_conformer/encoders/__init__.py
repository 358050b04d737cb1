"""One module for each kind of encoder: its config, its block and its public class."""
