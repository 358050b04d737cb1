"""Files and directories that we write: their indexes, and how they are replaced safely."""
