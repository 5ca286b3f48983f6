import base64
import json
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agent_sync import AbortError, CancellationToken, LocalEmbedder, ProviderError, Retry, SQLiteIndex, create_provider
from agent_sync.testing import forbid_real_models
from tests.network import has_ended
from tests.support import PATIENCE, in_thread


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, body))
        status, answer = self.server.faults.pop(0) if self.server.faults else (200, self.server.answer(body))
        self.send_response(status), self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def vendor():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.faults, server.answer = [], [], openai
        shared = {"base_url": f"http://127.0.0.1:{server.server_port}", "api_key": "secret-key"}
        server.provider = lambda name, **more: create_provider(name, retry=Retry(base_delay=0.001), **shared, **more)
        in_thread(lambda: server.serve_forever(0.005))
        yield server
        server.shutdown()


def vector(text):
    return [float(text.split()[-1]), 1.0]


def openai(body):
    vectors = [vector(text) for text in body["input"]]
    if body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack("<2f", *each)).decode() for each in vectors]
    return {"data": [{"index": at, "embedding": each} for at, each in enumerate(vectors)][::-1]}


def gemini(body):
    return {"embeddings": [{"values": vector(each["content"]["parts"][0]["text"])} for each in body["requests"]]}


def predict(body):
    return {"predictions": [{"embeddings": {"values": vector(each["content"])}} for each in body["instances"]]}


def content(body):
    return {"embedding": {"values": vector(body["content"]["parts"][0]["text"])}}


def titan(body):
    return {"embedding": vector(body["inputText"])}


def cohere(body):
    return {"embeddings": [vector(text) for text in body["texts"]]}


def cohere_4(body):
    return {"embeddings": {"float": cohere(body)["embeddings"]}}


def nova(body):
    return {"embeddings": [{"embedding": vector(body["singleEmbeddingParams"]["text"]["value"])}]}


GOOGLE = "/v1beta1/publishers/google/models"
VENDORS = [
    ("openai", "e", openai, 2048, "/embeddings", '"dimensions": 2'),
    ("azure", "e", openai, 2048, "/openai/v1/embeddings", '"model": "e"'),
    ("ollama", "e", openai, 32, "/v1/embeddings", '"model": "e"'),
    ("mistral", "e", openai, 256, "/embeddings", '"model": "e"'),
    ("gemini", "e", gemini, 100, "/v1beta/models/e:batchEmbedContents", '"RETRIEVAL_QUERY", "outputDimensionality": 2'),
    ("vertex", "e", predict, 250, f"{GOOGLE}/e:predict", '"task_type": "RETRIEVAL_QUERY"'),
    ("vertex", "gemini-embedding-001", predict, 1, f"{GOOGLE}/gemini-embedding-001:predict", "RETRIEVAL_QUERY"),
    ("vertex", "gemini-embedding-2", content, 1, f"{GOOGLE}/gemini-embedding-2:embedContent", "| query: 1"),
    ("bedrock", "amazon.titan-v2:0", titan, 1, "/model/amazon.titan-v2%3A0/invoke", '"dimensions": 2'),
    ("bedrock", "cohere.v3", cohere, 96, "/model/cohere.v3/invoke", "search_query"),
    ("bedrock", "us.cohere.v4", cohere_4, 96, "/model/us.cohere.v4/invoke", '"output_dimension": 2'),
    ("bedrock", "amazon.nova", nova, 1, "/model/amazon.nova/invoke", "GENERIC_RETRIEVAL"),
]


@pytest.mark.parametrize(("name", "model", "answer", "limit", "path", "part"), VENDORS)
def test_each_vendor_is_asked_in_its_format_and_within_its_limit(vendor, name, model, answer, limit, path, part):
    vendor.answer, embedder = answer, vendor.provider(name).embedder(model, dimensions=2)
    texts = [str(number) for number in range(limit + 1)]
    assert embedder.embed(texts, query=True) == [vector(text) for text in texts]
    assert [each for each, _ in vendor.seen] == [path, path] and part in json.dumps([body for _, body in vendor.seen])


def test_an_azure_deployment_keeps_its_version(vendor):
    vendor.provider("azure", api_version="2024-10-21").embedder("mine").embed(["1"])
    assert vendor.seen[0][0] == "/openai/deployments/mine/embeddings?api-version=2024-10-21"


def test_long_texts_make_smaller_batches_and_none_make_no_call(vendor):
    embedder = vendor.provider("openai").embedder("e")
    assert embedder.embed([]) == [] and len(embedder.embed(["語" * 4000 + " 1"] * 30)) == 30
    assert [len(body["input"]) for _, body in vendor.seen] == [24, 6]


def test_failures_are_retried_or_named_without_the_key(vendor):
    embedder = vendor.provider("openai").embedder("e")
    vendor.faults = [(503, {}), (429, {})]
    assert embedder.embed(["1"]) == [[1, 1]]
    for status, answer, cause in [
        (401, {"error": "secret-key is wrong"}, r"\*\*\* is wrong"),
        (200, {"error": {"message": "No such model"}}, "No such model"),
        (200, {"data": []}, "1 texts were sent"),
        (200, {"data": [{"embedding": [None]}]}, "not in the embeddings format"),
        (200, "text", "not in the embeddings format"),
    ]:
        vendor.faults = [(status, answer)]
        with pytest.raises(ProviderError, match=cause):
            embedder.embed(["1"])


def test_mistakes_are_refused_before_any_call(vendor):
    with pytest.raises(ValueError, match="no embedding model"):
        vendor.provider("anthropic").embedder("e")
    with pytest.raises(ValueError, match="Titan, Cohere or Nova"):
        vendor.provider("bedrock").embedder("claude")
    with pytest.raises(TypeError, match="texts must be a list"):
        vendor.provider("openai").embedder("e").embed("one text")
    with forbid_real_models(), pytest.raises(ProviderError, match="forbid_real_models"):
        vendor.provider("openai").embedder("e").embed(["1"])
    assert vendor.seen == []


def test_a_cancel_hangs_up_through_an_index(tmp_path):
    pytest.importorskip("numpy")
    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        provider = create_provider("openai-compatible", base_url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        index, token = SQLiteIndex(tmp_path / "index.db", embedder=provider.embedder("e")), CancellationToken()
        adding = pool.submit(index.add, "a", "d", "Tea.", cancellation_token=token)
        connection = silent.accept()[0]
        connection.recv(1)
        token.cancel()
        assert isinstance(adding.exception(PATIENCE), AbortError) and has_ended(connection) and index.ids("a") == []


@pytest.mark.skipif(not os.environ.get("AGENT_SYNC_LOCAL_EMBEDDER"), reason="set AGENT_SYNC_LOCAL_EMBEDDER=1")
def test_the_local_model_finds_by_meaning(tmp_path):
    index = SQLiteIndex(tmp_path / "index.db", embedder=LocalEmbedder())
    for text in ("Green tea is brewed cool.", "The automobile needs tyres.", "Invoices are due in May."):
        index.add("a", text, text)
    assert "automobile" in index.search("a", "car")[0].text
    assert [len(each) for each in index.embedder.embed(["", "word " * 5000, "\ud83d"])] == [384] * 3
    with pytest.raises(FileNotFoundError, match="tokenizer.json is missing"):
        LocalEmbedder(tmp_path).embed(["x"])
