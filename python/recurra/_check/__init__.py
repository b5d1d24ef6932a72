"""`recurra check`, and the cases and comparison that it shares with the tests. Private."""
