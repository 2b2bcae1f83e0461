"""Where rows come from: the `Source` interface, one module or folder for each format, and the catalog over them."""
