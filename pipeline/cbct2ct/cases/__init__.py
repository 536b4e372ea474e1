"""From a folder or manifest to cases, each with the very inputs that it will use."""
