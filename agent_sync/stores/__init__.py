"""Where conversations are kept. A store holds opaque text; what the text means is in `transcript`."""

from agent_sync.stores.store import Store

__all__ = ["Store"]
