"""What a sample is in the formats that say so. `known` lists them, and each has a file here."""
