"""Options and their checks, from Python and from TOML."""
