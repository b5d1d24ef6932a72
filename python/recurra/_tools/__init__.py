"""The `recurra` command, and `compare`."""
