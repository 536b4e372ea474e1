"""The jobs, which are also the Python API. Each module is imported alone, so light jobs never load torch."""
