"""Features, each a plugin or a tool that the loop knows nothing of."""
