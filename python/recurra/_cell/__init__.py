"""Cells that users write: traced into a program, and run by a fused time loop."""
