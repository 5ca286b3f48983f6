"""Stopping code that knows nothing of tokens. None of this is imported, or patched, until it is first used."""
