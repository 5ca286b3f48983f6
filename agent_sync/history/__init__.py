"""Transcripts: reading them from outside, mending them, and storing them."""
