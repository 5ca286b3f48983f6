"""How long a search takes in a large scope: `python -m tests.benchmarks.retrieval.speed`.

Passages are 40 made-up words whose frequencies follow Zipf's law, 25 to a document. A query is five words of one
passage, so it nearly always has some that most passages share. Vectors have 384 dimensions and cost next to nothing
to make, so the time is the store's own. The stores take turns at each query. "Found" is how often the passage that a
query came from is among its 10 hits.
"""

import argparse
import random
import tempfile
from functools import partial
from itertools import accumulate
from statistics import median, quantiles
from time import perf_counter, process_time

import numpy as np

from agent_sync import PostgresIndex, SQLiteIndex
from tests.benchmarks.retrieval import stores

WORDS = [f"w{number}" for number in range(30_000)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
SLOW_SECONDS = 10  # after this much in all, a store is given no more queries


class SumOfWords:
    """Gives each word a random vector, and each text the sum of its rarer words' vectors."""

    def __init__(self):
        self.vectors = np.random.default_rng(0).standard_normal((len(WORDS), 384), dtype="f4")
        self.vectors[:50] *= 0.1
        self.rows = {word: row for row, word in enumerate(WORDS)}

    def embed(self, texts, **options):
        sums = np.array([self.vectors[[self.rows.get(word, 0) for word in text.split()]].sum(0) for text in texts])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def make_documents(passages, seed, length=25):
    draw = partial(random.Random(seed).choices, WORDS, cum_weights=WEIGHTS, k=40)
    for number in range(passages // length):
        yield {"id": str(number), "title": "", "passages": [" ".join(draw()) for _ in range(length)]}


def make_queries(documents, count):
    chance = random.Random(1)
    for document in chance.choices(documents, k=count):
        position = chance.randrange(len(document["passages"]))
        yield " ".join(chance.sample(document["passages"][position].split(), 5)), (document["id"], position)


def timed(job):
    began = perf_counter()
    return job(), perf_counter() - began


def measure(searches, queries):
    """Print a row for each store, and return its hits."""
    first = {name: timed(partial(search, queries[0][0], 10))[1] for name, search in searches.items()}
    hits, seconds, cpu = ({name: [] for name in searches} for _ in range(3))
    for query, _ in queries:
        for name, search in searches.items():
            if sum(seconds[name]) < SLOW_SECONDS or len(seconds[name]) < 5:
                began = process_time()
                found, took = timed(partial(search, query, 10))
                cpu[name].append(process_time() - began)
                hits[name].append(found)
                seconds[name].append(took)
    print("\n| Store | Median, ms | 90th percentile | First | Median CPU | Found | Queries |\n|---|" + "--:|" * 6)
    for name, times in seconds.items():
        found = sum(source in each for each, (_, source) in zip(hits[name], queries, strict=False)) / len(times)
        figures = median(times), quantiles(times, n=10)[-1], first[name], median(cpu[name])
        cells = [f"{1000 * figure:.1f}" for figure in figures]
        print(f"| {name} | {' | '.join(cells)} | {found:.2f} | {len(times)} |", flush=True)
    return hits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=100_000)
    parser.add_argument("--other-scopes", type=int, default=0, help="then add this many scopes as large, and repeat")
    parser.add_argument("--postgres", metavar="URL", help="an empty database with pgvector")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    documents, embedder = list(make_documents(options.passages, seed=0)), SumOfWords()
    queries = list(make_queries(documents, 100))

    with tempfile.TemporaryDirectory() as folder:
        indexes = {"SQLiteIndex": partial(SQLiteIndex, f"{folder}/index.db")}
        if options.postgres:
            indexes["PostgresIndex"] = partial(PostgresIndex, options.postgres)
        ours, peers = {}, {}
        for name, open_index in indexes.items():
            ours[f"{name}, words"] = stores.searcher(open_index())
            filling = partial(stores.fill, open_index(embedder=embedder), documents)
            ours[f"{name}, words and meaning"], took = timed(filling)
            print(f"{name} was filled in {took:.0f} s.", flush=True)
        for name, build in {} if options.no_peers else stores.peers().items():
            peers[name], took = timed(partial(build, documents, embedder, tempfile.mkdtemp(dir=folder)))
            print(f"{name} was filled in {took:.0f} s.", flush=True)
        before = measure(ours | peers, queries)

        others = list(make_documents(options.passages, seed=1, length=2000)) if options.other_scopes else []
        for number in range(options.other_scopes):
            for open_index in indexes.values():
                stores.fill(open_index(embedder=embedder), others, f"other-{number}")
        if options.other_scopes:
            after = measure(ours, queries)
            print(
                f"\nWith the other scopes, the hits are the same: {all(after[each] == before[each] for each in ours)}"
            )


if __name__ == "__main__":
    main()
