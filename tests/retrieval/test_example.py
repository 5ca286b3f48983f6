import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sync.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples" / "ask_a_folder.py"
REAL_MODEL = os.environ.get("AGENT_SYNC_LOCAL_MODEL_URL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not os.environ.get("AGENT_SYNC_LOCAL_EMBEDDER"), reason="needs the local embedder")


def ask(folder, url):
    (folder / "shop").mkdir()
    (folder / "shop" / "returns.md").write_text("# Returns\n\nYou can return an order within 30 days.")
    (folder / "shop" / "post.html").write_text("<title>Shipping</title><p>Parcels ship from Leeds.</p>")
    command = [sys.executable, EXAMPLE, "shop", "Where do parcels ship from?", "--base-url", url]
    return subprocess.check_output(command, cwd=folder, text=True)


def test_the_answer_is_followed_by_its_sources(server, tmp_path):
    server.script(call("search_knowledge", query="delivery"), "From Leeds [1].")
    assert ask(tmp_path, server.url).endswith("2/2 added returns.md\n\nFrom Leeds [1].\n[1] Shipping\n")


@pytest.mark.skipif(not REAL_MODEL, reason="set AGENT_SYNC_LOCAL_MODEL_URL to the root of a llama.cpp server")
def test_a_real_model_answers_from_the_folder(tmp_path):
    printed = ask(tmp_path, f"{REAL_MODEL}/v1").partition("\n\n")[2]
    assert "Leeds" in printed and ("] Shipping" in printed or "It read: post.html" in printed)
