"""The one loop. It is private: plugins see only `agent_sync.plugin.Run`. Start reading at `turn.py`."""
