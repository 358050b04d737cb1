"""The plain modules that encoders are built from. They know no device and no precision."""
