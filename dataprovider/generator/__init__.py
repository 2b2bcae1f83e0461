"""All that runs in the training job: the handle, its position, its connection, the batch, and the launch."""
