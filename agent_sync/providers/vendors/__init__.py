"""Where each provider is, how it authenticates, and which format it speaks."""
