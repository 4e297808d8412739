"""Decoding and re-encoding of the stored images."""
