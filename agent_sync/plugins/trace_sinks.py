"""Where trace records go. Any function of one record is a sink."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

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
        self._append(b"")  # a bad path fails here, not in a log

    def __call__(self, record: TraceRecord) -> None:
        line = json.dumps({"version": TRACE_VERSION, **record.to_dict()}, separators=(",", ":"), default=str)
        self._append(f"{line}\n".encode())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JsonLinesSink) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def _append(self, data: bytes) -> None:
        # One write to a file opened for the purpose: lines never mix, and rotation and forks need no care.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            if os.write(descriptor, data) < len(data):
                raise OSError(f"Only part of a trace record fitted in {self.path}; free some space.")
        finally:
            os.close(descriptor)
