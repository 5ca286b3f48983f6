import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sync import Agent, Tracing, Usage
from agent_sync.plugins.trace_sinks import JsonLinesSink, TraceRecord
from agent_sync.testing import ScriptedModel


def test_the_first_format(tmp_path):
    record = TraceRecord("ai_call", "m", "r", None, "c", "Assistant Response", "success", Usage(input_tokens=3))
    record.start_ns, record.duration = 10**18, 1.5
    JsonLinesSink(tmp_path / "trace")(record)
    assert (tmp_path / "trace").read_text() == (
        '{"version":1,"type":"ai_call","name":"m","run_id":"r","parent_run_id":null,"conversation_id":"c",'
        '"label":"Assistant Response","status":"success","usage":{"input_tokens":3,"output_tokens":0,'
        '"cache_read_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"estimated":false},"error":null,'
        '"detail":{},"input":null,"output":null,"duration":1.5,'
        '"started_at":"2001-09-09T01:46:40Z","ended_at":"2001-09-09T01:46:41.500000Z"}\n'
    )


def test_long_lines_from_many_threads_never_mix(tmp_path):
    path, text = tmp_path / "trace", "é\n\u2028" * 20_000
    agent = Agent(ScriptedModel(lambda request: text), plugins=[Tracing(JsonLinesSink(path), include_content=True)])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(agent.invoke, ["half an emoji \ud83d"] * 16))
    assert [json.loads(line)["output"][0]["text"] for line in path.read_text().splitlines()] == [text] * 32


def test_the_file_is_private_and_can_be_rotated_by_truncation(tmp_path):
    path = tmp_path / "trace"
    agent = Agent(ScriptedModel("One", "Two"), plugins=[Tracing(JsonLinesSink(path))])
    agent.invoke("1")
    path.write_text("")
    agent.invoke("2")
    assert [json.loads(line)["type"] for line in path.read_text().splitlines()] == ["ai_call", "session"]
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0


def test_a_bad_path_fails_at_once(tmp_path):
    with pytest.raises(FileNotFoundError):
        JsonLinesSink(tmp_path / "missing" / "trace")
