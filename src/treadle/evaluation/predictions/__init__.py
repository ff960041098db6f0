"""`treadle predict`, and the file that it writes."""
