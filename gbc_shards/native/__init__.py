"""The native layout: zip archives and SQLite stores, in shards."""
