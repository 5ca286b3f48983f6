"""Retrieval beside its peers. Run `quality FOLDER`, `speed` or `plugins` with `python -m`."""
