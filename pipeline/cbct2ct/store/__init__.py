"""What we write and reopen. Each stored file is a typed record with a format version."""
