import re
import signal
import subprocess
import sys

import pytest

from agent_sync.cli import main
from agent_sync.testing import refuse, say
from tests.support import PATIENCE


def test_the_tour_shows_a_tool_a_stop_and_the_next_turn(capsys):
    assert main([]) == 0
    shown = capsys.readouterr().out
    last_word = re.search(r"(\S+) \[stopped\]", shown)[1]
    assert "scripted server" in shown and "-> 42]" in shown and re.search(r"hang-up [\d.]+ ms later", shown)
    assert f'{last_word}".' in shown.partition("[stopped]")[2]


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(server):
    server.script(say("Once \x1b[2Jupon", end="stall"), "The end.")
    command = [sys.executable, "-m", "agent_sync", f"{server.url}/v1", "m"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, preexec_fn=heed_ctrl_c
    ) as chat:
        chat.stdin.write(b"A story\n")
        shown = b""
        while b"upon" not in shown:
            shown += chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        assert server.requests[0].hung_up.wait(PATIENCE)
        shown += chat.communicate(b"\nGo on\n", PATIENCE)[0]
    assert chat.returncode == 0 and b"[stopped]" in shown and b"The end." in shown and b"\x1b" not in shown
    assert [m["content"] for m in server.requests[1].body["messages"]] == ["A story", "Once \x1b[2Jupon", "Go on"]


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored


@pytest.mark.parametrize(
    "words", [["qwen3:8b"], ["openai-chat:qwen3:8b"], ["--model", "qwen3:8b"], ["ollama", "qwen3:8b"]]
)
def test_a_failure_is_one_line_and_the_exit_status(server, words):
    server.script(refuse(404, "No such model"))
    command = [sys.executable, "-m", "agent_sync", *words, "--base-url", server.url]
    done = subprocess.run(command, input="Hi\n", capture_output=True, text=True, env={"AGENT_SYNC_API_KEY": "k"})
    assert (done.returncode, done.stderr, server.requests[0].body["model"]) == (1, "", "qwen3:8b")
    assert "No such model" in done.stdout


def test_a_wrong_model_string_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["gpt-5"])
    assert "provider:model" in capsys.readouterr().err


def test_a_refused_prompt_is_not_sent_again(server):
    server.script(refuse(400, "maximum context length exceeded"), "Hello")
    command = [sys.executable, "-m", "agent_sync", server.url.removeprefix("http://"), "m"]
    assert subprocess.run(command, input=b"A long paste\nHi\n", capture_output=True).returncode == 0
    assert [message["content"] for message in server.requests[1].body["messages"]] == ["Hi"]
