import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sync.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples" / "ask_a_folder.py"
REAL_MODEL = os.environ.get("AGENT_SYNC_LOCAL_MODEL_URL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not os.environ.get("AGENT_SYNC_LOCAL_EMBEDDER"), reason="needs the local embedder")
QUESTIONS = ["Search for where parcels ship from.", "Which city do parcels ship from?", "Where do parcels ship from?"]


def ask(folder, url, question=QUESTIONS[-1]):
    (folder / "shop").mkdir(exist_ok=True)
    (folder / "shop" / "returns.md").write_text("# Returns\n\nYou can return an order within 30 days.")
    (folder / "shop" / "post.html").write_text("<title>Shipping</title><p>Parcels ship from Leeds.</p>")
    command = [sys.executable, EXAMPLE, "shop", question, "--base-url", url]
    return subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE).stdout


def test_the_answer_is_followed_by_its_sources(server, tmp_path):
    server.script(call("search_knowledge", query="delivery"), "From Leeds [1].")
    assert ask(tmp_path, server.url).endswith("2/2 added returns.md\n\nFrom Leeds [1].\n[1] Shipping\n")


@pytest.mark.skipif(not REAL_MODEL, reason="set AGENT_SYNC_LOCAL_MODEL_URL to the root of a llama.cpp server")
@pytest.mark.timeout(600)
def test_a_real_model_answers_from_the_folder(tmp_path):
    # Even at temperature 0, a 360M model's answer varies with its server's cache, so one of three must be right.
    answers = (ask(tmp_path, f"{REAL_MODEL}/v1", question).partition("\n\n")[2] for question in QUESTIONS)
    assert any("Leeds" in each and ("] Shipping" in each or "It read: post.html" in each) for each in answers)
