"""The engine and the writer that an inference config names."""
