"""`recurra bench`. Private."""
