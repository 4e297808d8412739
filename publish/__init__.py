"""The maintainer's side, and the command line."""
