"""The layer mix."""
