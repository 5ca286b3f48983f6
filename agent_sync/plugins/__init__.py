"""Features, each built on the public hooks alone."""
