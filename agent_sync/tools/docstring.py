"""A tool's description, and those of its parameters, from a Google, Sphinx or NumPy docstring."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection

_HEADING = r"(Args|Arguments|Parameters|Params|Keyword Args):?"
_ENTRY = r"(?::param\s+(?:[^:]*\s)?(\w+)|(\w+)(?:\s*\(.*?\))?)\s*:\s*(.*)|(\w+)"


def read_docstring(docstring: str | None, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text without its parameter section, and the description of each parameter."""
    kept: list[str] = []
    described: dict[str, list[str]] = {}
    style = ""  # of the parameter section that is open
    words: list[str] | None = None  # of the entry that is open
    entry_indent = 0
    for line in inspect.cleandoc(docstring or "").splitlines():
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if not style and re.fullmatch(_HEADING, text):
            style, words = "google" if text.endswith(":") else "numpy", None
        elif style and not text.strip("-"):
            continue
        elif words is not None and text and indent > entry_indent:
            words.append(text)
        elif (style or text.startswith(":param")) and (entry := _entry(text, parameters, style, indent)):
            words, entry_indent = described.setdefault(entry[0], []), indent
            words.append("" if style == "numpy" else entry[1])
        else:
            kept += [""] * bool(style) + [line]
            style, words = "", None
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()
    return description, {name: " ".join(filter(None, words)) for name, words in described.items()}


def _entry(text: str, parameters: Collection[str], style: str, indent: int) -> tuple[str, str] | None:
    if match := re.fullmatch(_ENTRY, text):
        name = match[1] or match[2] or match[4]
        if name in parameters or match[1] or (style == "google" and indent):
            return name, match[3] or ""
    return None
