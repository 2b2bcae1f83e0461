"""What the workers have done so far, under the names that `statistics()` gives it."""

from dataclasses import dataclass

from dataprovider.comm.messages import Done


@dataclass
class Totals:
    planning_seconds: float = 0
    reading_seconds: float = 0
    decoding_seconds: float = 0
    user_function_seconds: float = 0
    rows_read: int = 0
    buckets_filled: int = 0
    rows_decoded: int = 0
    restarts: int = 0

    def add(self, done: Done) -> None:
        """Count a reader's task."""
        self.reading_seconds += done.seconds - done.user_seconds - done.decoding_seconds
        self.decoding_seconds += done.decoding_seconds
        self.user_function_seconds += done.user_seconds
        self.rows_read += done.rows
        self.rows_decoded += done.rows_decoded
