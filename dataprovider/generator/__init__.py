"""What a training loop holds: the handle and its position."""
