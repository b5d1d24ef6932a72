"""Seeded cases and their true results, which `recurra check` shares with the tests."""
