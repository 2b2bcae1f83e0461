"""Where rows come from: the `Source` interface, and one module or folder for each format."""
