"""Models: the protocol, the wire formats, and how a call runs on a worker."""
