"""Each page's `python` blocks run in order, as one script, and must print each `text` block that follows one.

`py` blocks are fragments, and are only compiled.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, server, tmp_path):
    for fragment in blocks(page, "py"):
        compile(fragment, page.name, "exec")
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")))
    server.script(lambda request: "Hello from the scripted server.")
    vendors = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "GOOGLE_GEMINI_BASE_URL": server.url,
    }
    keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"], "scripted-key")
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | vendors | keys,
        capture_output=True,
        text=True,
        timeout=90,
    )
    if missing := re.search(r"needs the '\w+' extra|No module named '(?!agent_sync)\w+'", done.stderr):
        pytest.skip(missing[0])
    assert done.returncode == 0, done.stderr
    shown = re.findall(
        r"^```python\n(?:(?!```).*\n)*```\n\n```text\n((?:(?!```).*\n)*)```", page.read_text(), re.MULTILINE
    )
    assert [output for output in shown if output not in done.stdout] == [], done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
