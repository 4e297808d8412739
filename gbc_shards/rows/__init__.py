"""The row schema, and stored samples turned into it."""
