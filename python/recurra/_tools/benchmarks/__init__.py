"""The rows of `recurra bench`, their peers, and how they are timed."""
