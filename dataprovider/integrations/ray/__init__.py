"""`provider.ray()`: batches are read here, and `process_function` runs in Ray actors."""
