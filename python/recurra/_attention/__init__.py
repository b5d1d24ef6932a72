"""Additive and dot attention."""
