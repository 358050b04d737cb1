"""The stages, in three groups. A method returns its result, and builds it if it is missing."""
