"""Image metrics, in named conventions."""
