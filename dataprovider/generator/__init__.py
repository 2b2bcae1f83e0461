"""What stands behind a handle in the training job: its position, its feed and its batches."""
