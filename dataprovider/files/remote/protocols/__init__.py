"""Single requests to a server, with one module for each kind of server. Nothing here retries."""
