"""Files behind URLs, through fsspec. Nothing imports that until a URL is read."""
