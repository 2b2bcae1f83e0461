"""Finds out, once, what each file holds and where its bytes are."""
