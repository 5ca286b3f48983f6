"""The one logger."""

import logging

log = logging.getLogger("agent_sync")
