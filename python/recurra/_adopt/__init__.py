"""Putting an existing model on recurra, and reporting what ran."""
