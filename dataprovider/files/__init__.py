"""Files, whatever their format: paths, stamps, memory maps, and writing that is all or nothing."""
