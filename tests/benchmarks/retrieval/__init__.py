"""Retrieval beside its peers: `python -m tests.benchmarks.retrieval.quality FOLDER`, and `.speed`."""
