"""Field of view, body outline and air level."""
