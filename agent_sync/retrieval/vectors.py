"""The arithmetic on vectors. Only an index with an embedder imports this, and so numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from agent_sync.errors import missing_extra

try:
    import numpy as np
    from numpy.typing import NDArray
except ImportError as error:
    raise missing_extra("vectors", "An index with an embedder") from error

Array = NDArray[Any]


def pack(vectors: Any, count: int) -> list[bytes]:
    """What an embedder returned, each vector scaled to length 1 and written as little-endian 32-bit floats."""
    try:
        matrix = np.array(vectors, dtype="<f4")
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.ndim != 2 or len(matrix) != count or not matrix.size or not np.isfinite(matrix).all():
        raise ValueError(f"The embedder must return {count} vectors of finite numbers, all of one length.")
    lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
    matrix /= np.where(lengths > 0, lengths, 1)
    return [row.tobytes() for row in matrix]


def unpack(vectors: Sequence[bytes]) -> Array:
    """Packed vectors as the rows of a matrix."""
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)


def compare(blocks: Sequence[tuple[Sequence[int], Array]], vector: bytes, allowed: set[int] | None) -> Cosines:
    """Compare a packed vector with blocks of passages, each given as their numbers and a matrix."""
    query = unpack([vector])[0]
    # A matrix product would start BLAS's threads, which cost more than they save on a busy server.
    cosines = [np.einsum("ij,j->i", matrix, query) for _, matrix in blocks]
    return Cosines(np.concatenate([numbers for numbers, _ in blocks]), np.concatenate(cosines), allowed)


class Cosines:
    """The `Similarities` of a scope's passages to one query. `numbers` is in rising order."""

    def __init__(self, numbers: Array, cosines: Array, allowed: set[int] | None) -> None:
        # Models differ in the range of their cosines, so only the distance above the scope's average is used.
        cosines = cosines.astype(float).round(6)
        floor = cosines.mean() if len(cosines) else 0
        if allowed is not None:
            is_allowed = np.isin(numbers, np.fromiter(allowed, "i8", len(allowed)))
            numbers, cosines = numbers[is_allowed], cosines[is_allowed]
        spread = cosines.max(initial=-1) - floor
        scaled = (cosines - floor) / spread if spread > 1e-6 else np.zeros(len(cosines))
        # Below the average, a passage keeps a trace of its cosine, so that it is still found, and in order.
        self._numbers, self._values = numbers.astype("i8"), np.maximum(scaled, 1e-3 * np.maximum(cosines, 0))

    def best(self, count: int) -> list[int]:
        values = self._values
        bar = np.partition(values, -count)[-count] if len(values) > count else 0
        chosen = np.concatenate([np.flatnonzero(values > bar), np.flatnonzero(values == bar)])[:count]
        return list(self._numbers[chosen].tolist())

    def of(self, numbers: list[int]) -> list[float]:
        if not len(self._numbers):
            return [0.0] * len(numbers)
        wanted = np.array(numbers, dtype="i8")
        places = np.searchsorted(self._numbers, wanted).clip(max=len(self._numbers) - 1)
        return list(np.where(self._numbers[places] == wanted, self._values[places], 0).tolist())
