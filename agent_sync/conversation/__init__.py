"""The stateful form of an agent.

`record` is the stored form, `lease` and `lapse` let one run at a time write it, `plan` and `live_run` make and drive
that run, `follower` reads it from another process, and `keeper` tends both in the background.
"""

from agent_sync.conversation.conversation import Conversation, LastRun

__all__ = ["Conversation", "LastRun"]
