"""Data loading: files and Python objects become a `Source`, which a `Dataset` parses into `Rows` by a `Schema`."""
