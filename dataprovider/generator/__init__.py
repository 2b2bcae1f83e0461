"""What a training loop holds: the handle, its position, and the batch."""
