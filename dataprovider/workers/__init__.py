"""The worker processes: fillers plan, readers copy rows into buckets, and writers save a stream."""
