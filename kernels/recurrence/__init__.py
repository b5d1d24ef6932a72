"""The recurrent time loops."""
