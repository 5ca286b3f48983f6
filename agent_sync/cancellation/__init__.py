"""Tokens, the flags that can stand in for them, and the threads that serve both."""
