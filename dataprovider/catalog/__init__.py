"""What is known of all the data: the scan, the fields, the classes and the samples."""
