"""What is known of all the data: the scan and its cache, the fields, the classes, and which rows are samples."""
