"""Where files live: a local folder, any fsspec URL, or one commit of a Hub repo."""
