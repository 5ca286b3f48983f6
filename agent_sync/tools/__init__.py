"""From a typed function to a schema, a validated call and a result."""
