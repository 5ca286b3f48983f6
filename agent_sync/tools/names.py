"""Names of tools: those that come from elsewhere, and those that a model garbles."""

from __future__ import annotations

import re
from collections.abc import Container

_LONGEST_NAME = 64


def portable_name(name: str, taken: Container[str] = ()) -> str:
    """MCP and LangChain allow names that model providers do not. One that has to change avoids those in `taken`."""
    import hashlib

    safe = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    if len(safe) <= _LONGEST_NAME and (safe == name or safe not in taken):
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
