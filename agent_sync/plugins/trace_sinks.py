"""Where trace records go. Any function of one record is a sink."""

from __future__ import annotations

import json
import os
import weakref
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from agent_sync.jsontext import encode_json
from agent_sync.plugins.trace_record import TraceRecord

TRACE_VERSION = 1


class LiveSink(ABC):
    """A sink that also hears when each record begins, so that it can nest other spans in it."""

    @abstractmethod
    def begin(self, record: TraceRecord, parent: TraceRecord | None) -> None:
        """The record is still empty. With no `parent`, it belongs in whatever the calling code is doing."""

    @abstractmethod
    def within(self, record: TraceRecord) -> AbstractContextManager[object]:
        """Entered round a tool, on the tool's thread."""

    @abstractmethod
    def __call__(self, record: TraceRecord) -> None:
        """The record is whole."""


class JsonLinesSink:
    """Appends a line for each record to a file that only its owner can read. Threads and processes can share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # a run may end while Python exits

    def __call__(self, record: TraceRecord) -> None:
        document = {"version": TRACE_VERSION, **record.to_dict()}
        line = encode_json(document)
        if not line.isascii():  # some readers take U+2028 for the end of a line
            line = json.dumps(document, separators=(",", ":")).encode()
        # One write in append mode, so lines never mix.
        if os.write(self._descriptor, line + b"\n") <= len(line):
            raise OSError(f"Only part of a trace record fitted in {self.path}; free some space.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JsonLinesSink) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)
