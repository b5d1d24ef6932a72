"""The parts of translate.py."""
