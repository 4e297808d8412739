"""One graph: its stored record, its JSON form, its regions and its prompt."""
