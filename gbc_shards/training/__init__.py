"""Rows for a training loop: as a stream, by index, and in batches."""
