"""Plain torch: the specification, the test oracle and the fallback. Private."""
