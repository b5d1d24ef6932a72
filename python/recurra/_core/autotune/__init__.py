"""Choosing a GPU kernel by measuring on the user's card. A family's gpu.py has its candidates."""
