"""Weighted sums of layers."""
