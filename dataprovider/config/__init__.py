"""Turns what a user has written, in Python or in TOML, into the recipe of a provider."""
