"""The worker processes: fillers work out the rows, and readers copy them into buckets."""
