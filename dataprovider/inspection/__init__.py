"""What the commands `inspect` and `bench` find out about a user's files."""
