"""The coordinator's decisions: events in, commands out. Nothing here does I/O or reads a clock."""
