"""Indexes that find passages of text by their words and their meaning."""
