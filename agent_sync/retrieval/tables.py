"""What an index keeps in its database, in the SQL that SQLite and PostgreSQL share.

    settings    the embedder that made the vectors, and what a database needs for itself
    scopes      a scope's id, and the counts that BM25 needs
    documents   a document's key, its range of numbers, and a digest of its content
    texts       by number: a document's header, followed by its passages
    postings    for a block of numbers and a term, the passages that have that term

Every row but the settings belongs to one scope and is reached through its id, so a search never reads another
scope's. Ids and numbers are never used twice. Only `texts` holds anything readable: the names of
scopes and documents, words and filters are stored as hashes.
"""

from __future__ import annotations

import json
import secrets
import sys
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from agent_sync.retrieval.filters import meta_terms
from agent_sync.retrieval.ranking import REACH, Postings, Similarities, invert

FORMAT_VERSION = 1
BLOCK = 4096
EVERY_PASSAGE = 0
"""A term that all passages have."""

SHARED_SCHEMA = """
CREATE TABLE {t}settings (name TEXT PRIMARY KEY, value TEXT NOT NULL){clustered};
CREATE TABLE {t}scopes (
    key {blob} PRIMARY KEY, id BIGINT NOT NULL,
    next_number BIGINT NOT NULL, passages BIGINT NOT NULL, words BIGINT NOT NULL
){clustered};
CREATE TABLE {t}documents (
    scope BIGINT, key {blob}, number BIGINT NOT NULL, length BIGINT NOT NULL, digest {blob} NOT NULL,
    PRIMARY KEY (scope, key)
){clustered};
CREATE UNIQUE INDEX {t}documents_in_order ON {t}documents (scope, number);
CREATE TABLE {t}postings (
    scope BIGINT, block INTEGER, term BIGINT, numbers {blob} NOT NULL, tallies {blob} NOT NULL,
    PRIMARY KEY (scope, block, term)
){clustered};
"""


@dataclass(frozen=True)
class Document:
    """A document as an index holds it. A hit's `position` is a place in its `passages`."""

    id: str
    passages: tuple[str, ...]
    title: str = ""
    url: str | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None
    """The `prefix` with which `add_folder` added it, or None if `add` did."""

    @cached_property
    def header(self) -> bytes:
        """All but the passages, as JSON."""
        fields = {"id": self.id, "title": self.title, "url": self.url, "meta": self.meta}
        return json.dumps(fields if self.folder is None else fields | {"folder": self.folder}).encode()

    @cached_property
    def digest(self) -> bytes:
        """A hash that changes if anything in the document does."""
        return key_of(self.header.decode(), *self.passages)


class Scope(NamedTuple):
    """A row of `scopes`."""

    key: bytes
    id: int
    next_number: int
    passages: int
    words: int


class Entry(NamedTuple):
    """A row of `documents`. The header has `number`, and the `length` passages follow it."""

    number: int
    length: int
    digest: bytes


class Text(NamedTuple):
    """A row of `texts`. `document` is the number of its header."""

    number: int
    document: int
    data: bytes
    vector: bytes | None


def key_of(*names: str) -> bytes:
    """The hash that stands for a scope or a document."""
    return sha256(json.dumps(names).encode()).digest()[:16]


class Tables(ABC):
    """An index's tables, within one transaction. A subclass has what differs between databases."""

    blob: str
    """The type for bytes."""
    texts: str
    """Where the rows of `texts` are read from."""

    @abstractmethod
    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Run a statement, in which `{t}` is the prefix of the tables and `?` a parameter. Bytes come as `bytes`."""

    @abstractmethod
    def query_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run a statement for each row."""

    @abstractmethod
    def insert_texts(self, scope: Scope, rows: Sequence[Text]) -> None:
        """Store a document's header and passages."""

    @abstractmethod
    def erase_texts(self, scope: Scope, first: int, last: int) -> None:
        """Remove the texts and vectors with these numbers and those between."""

    @abstractmethod
    def vectors(self, scope: Scope, first: int, last: int) -> dict[int, bytes]:
        """The packed vectors in this range, by number."""

    @abstractmethod
    def similarities(self, scope: Scope, vector: bytes, allowed: set[int] | None) -> Similarities:
        """Compare a packed vector with every passage of the scope."""

    # Settings and scopes

    def settings(self) -> dict[str, str]:
        return dict(self.query("SELECT name, value FROM {t}settings"))

    def set_once(self, **settings: str) -> None:
        """Store settings, unless another writer has."""
        self.query_many("INSERT INTO {t}settings VALUES (?, ?) ON CONFLICT DO NOTHING", settings.items())

    def scope(self, key: bytes) -> Scope | None:
        return next(map(Scope._make, self.query("SELECT * FROM {t}scopes WHERE key = ?", key)), None)

    def scopes(self) -> list[Scope]:
        return list(map(Scope._make, self.query("SELECT * FROM {t}scopes")))

    def lock_scope(self, key: bytes) -> Scope:
        """Make the scope if it is missing. Writing its row orders all who change it."""
        sql = "INSERT INTO {t}scopes VALUES (?, ?, 0, 0, 0) ON CONFLICT (key) DO UPDATE SET id = {t}scopes.id"
        self.query(sql, key, secrets.randbits(63))
        scope = self.scope(key)
        assert scope is not None
        return scope

    def remove_scope(self, scope: Scope) -> None:
        self.erase_texts(scope, 0, scope.next_number)
        self.query("DELETE FROM {t}postings WHERE scope = ?", scope.id)
        self.query("DELETE FROM {t}documents WHERE scope = ?", scope.id)
        self.query("DELETE FROM {t}scopes WHERE key = ?", scope.key)

    # Documents

    def entry(self, scope: Scope, id: str) -> Entry | None:
        sql = "SELECT number, length, digest FROM {t}documents WHERE scope = ? AND key = ?"
        return next(map(Entry._make, self.query(sql, scope.id, key_of(id))), None)

    def entries(self, scope: Scope, allowed: set[int] | None = None, limit: int | None = None) -> list[Entry]:
        """The newest first."""
        sql = "SELECT number, length, digest FROM {t}documents WHERE scope = ?"
        if allowed is None:
            rows = self.query(sql + " ORDER BY number DESC LIMIT ?", scope.id, limit or sys.maxsize)
        else:
            rows = [row for some in _sql_lists(allowed) for row in self.query(f"{sql} AND number IN {some}", scope.id)]
        return sorted(map(Entry._make, rows), reverse=True)[:limit]

    def read(self, scope: Scope, entries: Sequence[Entry]) -> list[Document]:
        ranges = [range(entry.number, entry.number + entry.length + 1) for entry in entries]
        found = self.read_texts(scope, [number for numbers in ranges for number in numbers])
        return [
            Document(
                passages=tuple(found[number][1].decode() if number in found else "" for number in passages),
                **json.loads(found[header][1]),
            )
            for header, *passages in ranges
            if header in found
        ]

    def read_texts(self, scope: Scope, numbers: Collection[int]) -> dict[int, tuple[int, bytes]]:
        """By number, the number of each text's header, and its data."""
        sql = f"SELECT number, document, data FROM {self.texts} WHERE scope = ? AND number IN "
        rows = (row for some in _sql_lists(numbers) for row in self.query(sql + some, scope.id))
        return {number: (document, data) for number, document, data in rows}

    def insert(self, scope: Scope, document: Document, vectors: Mapping[int, bytes]) -> None:
        """Add a document to a locked scope. `vectors` is by position."""
        start, length = scope.next_number, len(document.passages)
        passages, postings, words = _invert(document, start)
        texts = [Text(at, start, text.encode(), vectors.get(at - start - 1)) for at, text in passages.items()]
        self.insert_texts(scope, [Text(start, start, document.header, None), *texts])
        sql = "INSERT INTO {t}documents VALUES (?, ?, ?, ?, ?)"
        self.query(sql, scope.id, key_of(document.id), start, length, document.digest)
        self.query_many(
            "INSERT INTO {t}postings AS old VALUES (?, ?, ?, ?, ?) ON CONFLICT (scope, block, term) DO UPDATE"
            f" SET numbers = CAST(old.numbers || excluded.numbers AS {self.blob}),"
            f" tallies = CAST(old.tallies || excluded.tallies AS {self.blob})",
            sorted((scope.id, block, term, *data) for term, each in postings.items() for block, data in _blocks(each)),
        )
        self._count(scope, length + REACH, len(passages), words)

    def remove(self, scope: Scope, entry: Entry) -> None:
        """Take a document out of a locked scope."""
        first, last = entry.number, entry.number + entry.length
        passages, postings, words = _invert(self.read(scope, [entry])[0], first)
        changed, emptied = [], []
        for block, term, each in self.posting_blocks(scope, postings, range(first // BLOCK, last // BLOCK + 1)):
            gone = slice(bisect_left(each.numbers, first), bisect_left(each.numbers, last + 1))
            del each.numbers[gone], each.tallies[gone]
            if each.numbers:
                changed.append((_stored(each.numbers), _stored(each.tallies), scope.id, block, term))
            else:
                emptied.append((scope.id, block, term))
        one = "WHERE scope = ? AND block = ? AND term = ?"
        self.query_many("UPDATE {t}postings SET numbers = ?, tallies = ? " + one, changed)
        self.query_many("DELETE FROM {t}postings " + one, emptied)
        self.erase_texts(scope, first, last)
        self.query("DELETE FROM {t}documents WHERE scope = ? AND number = ?", scope.id, first)
        self._count(scope, 0, -len(passages), -words)

    def _count(self, scope: Scope, numbers: int, passages: int, words: int) -> None:
        sql = "UPDATE {t}scopes SET next_number = next_number + ?, passages = passages + ?, words = words + ?"
        self.query(sql + " WHERE key = ?", numbers, passages, words, scope.key)

    # Postings

    def postings(self, scope: Scope, terms: Collection[int]) -> list[Postings]:
        """Those of each term, in the terms' order."""
        whole = {term: Postings() for term in terms}
        for _, term, each in self.posting_blocks(scope, terms):
            whole[term].numbers += each.numbers
            whole[term].tallies += each.tallies
        return list(whole.values())

    def posting_blocks(
        self, scope: Scope, terms: Collection[int], blocks: range | None = None
    ) -> Iterator[tuple[int, int, Postings]]:
        """The block, term and postings of each row. A term's blocks come in rising order."""
        sql = "SELECT block, term, numbers, tallies FROM {t}postings WHERE scope = ?"
        for some_blocks in _sql_lists(blocks or range(scope.next_number // BLOCK + 1)):
            for some_terms in _sql_lists(terms):
                rows = self.query(f"{sql} AND block IN {some_blocks} AND term IN {some_terms}", scope.id)
                for block, term, numbers, tallies in sorted(rows):
                    yield block, term, Postings(_loaded("I", numbers), _loaded("H", tallies))

    def matching(self, scope: Scope, conditions: Sequence[set[int]]) -> set[int] | None:
        """The numbers of the headers and passages that meet every condition, or None if there is none to meet."""
        each = [set[int]().union(*(found.numbers for found in self.postings(scope, terms))) for terms in conditions]
        return set.intersection(*each) if each else None


def _invert(document: Document, start: int) -> tuple[dict[int, str], dict[int, Postings], int]:
    """The passages that are not blank by their numbers, all the document's postings, and its count of words."""
    passages = {number: text for number, text in enumerate(document.passages, start + 1) if text}
    postings, words = invert(passages, document.title)
    postings[EVERY_PASSAGE] = _untallied(list(passages))
    return passages, postings | dict.fromkeys(meta_terms(document.meta), _untallied([start, *passages])), words


def _untallied(numbers: list[int]) -> Postings:
    return Postings(array("I", numbers), array("H", [0]) * len(numbers))


def _blocks(postings: Postings) -> Iterator[tuple[int, tuple[bytes, bytes]]]:
    numbers, start = postings.numbers, 0
    while start < len(numbers):
        block = numbers[start] // BLOCK
        end = bisect_left(numbers, (block + 1) * BLOCK)
        yield block, (_stored(numbers[start:end]), _stored(postings.tallies[start:end]))
        start = end


def _stored(values: array[int]) -> bytes:
    return _loaded(values.typecode, values.tobytes()).tobytes()


def _loaded(typecode: str, data: bytes) -> array[int]:
    values: array[int] = array(typecode, data)
    if sys.byteorder == "big":  # what is stored is little-endian
        values.byteswap()
    return values


def _sql_lists(integers: Collection[int], size: int = 5000) -> list[str]:
    values = [f"{each:d}" for each in integers]
    return [f"({','.join(values[at : at + size])})" for at in range(0, len(values), size)]
