"""Files in and out. Input is validated here, once."""
