"""One graph: its stored record, its JSON form, its counts and its prompt."""
