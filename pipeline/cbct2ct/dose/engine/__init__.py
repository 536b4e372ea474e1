"""A pencil-beam dose engine for photons."""
