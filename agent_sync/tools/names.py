"""Names of tools: those that come from elsewhere, and those that a model garbles."""

from __future__ import annotations

import re
from collections.abc import Container

_LONGEST_NAME = 64
_DEBRIS = r"""
    (?: [\s"'`] | <function= | <[^<>=]*> | \[TOOL_CALLS\] | to= | (?:functions?|tools?|default_api|call)[.:/] )*
    (?P<name> [\w-]+ )
    (?: :\d+ | \(\) )?
    [\s"'`>]*
    (?: (?: < | \[ARGS\] ) .* )?
"""


def portable_name(name: str, taken: Container[str] = ()) -> str:
    """MCP and LangChain allow names that model providers do not. One that has to change avoids those in `taken`."""
    import hashlib

    safe = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    if len(safe) <= _LONGEST_NAME and (safe == name or safe not in taken):
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def without_debris(name: str) -> str:
    """What a model called, without the pieces of its chat template that some servers leave on a tool's name."""
    match = re.fullmatch(_DEBRIS, name, re.DOTALL | re.VERBOSE)
    return match["name"] if match else name
