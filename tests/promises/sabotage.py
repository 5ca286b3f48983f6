"""Break each promise in a copy of the project, and see a test fail: `python -m tests.promises.sabotage`."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
HANGING_UP, STREAMS = "tests/transport/test_hanging_up.py", "tests/loop/test_streams.py"
RETRY = "tests/transport/test_retry.py"
RUNNING, TOOLS, SWEEP = "tests/loop/test_running.py", "tests/loop/test_tool_calls.py", "tests/promises/test_sweep.py"

# What breaks, the file, the code, what replaces it, and the tests that should notice.
SABOTAGE = [
    ("1: the socket is not shut", "transport/line.py", "sock.shutdown(socket.SHUT_RDWR)", "pass", STREAMS),
    ("1: a reused socket is free", "transport/adapter.py", "elif self.line is not line:", "elif False:", HANGING_UP),
    ("1: a backoff ignores the token", "transport/retry.py", "sleep=token.wait,", "", RETRY),
    ("2: a turn is left open", "_loop/driver.py", "    run.close_turn()\n", "", RUNNING),
    ("2: a callback's error is lost", "_loop/state.py", " " * 24 + "self.fail(error)", " " * 24 + "pass", RUNNING),
    ("3: calls go unanswered", "_loop/driver.py", "run.batch.wind_down()", "pass", TOOLS),
    ("3: cut text is lost", "_loop/turn.py", "if not cut.is_blank and", "if False and", RUNNING),
    ("3: a tool runs after a cancel", "_loop/tools.py", 'run.check("tools", ', "dict(", SWEEP),
    ("4: tools move to workers", "_loop/tools.py", "if tool.parallel:", "if True:", TOOLS),
    ("4: the collector runs hooks", "_loop/streams.py", " is threading.current_thread():", ":", STREAMS),
    ("5: a listener is left", "_loop/driver.py", "run.stop_watching()", "pass", SWEEP),
    ("5: a timer is left", "providers/exchange.py", "watchdog.stop()", "pass", SWEEP),
    ("5: workers hold the exit", "cancellation/workers.py", "daemon=True", "daemon=False", TOOLS),
]  # fmt: skip


def first_failure(file, code, replacement, tests):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("agent_sync", "tests"):
            shutil.copytree(
                ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("node_modules", "__pycache__")
            )
        shutil.copy(ROOT / "pyproject.toml", folder)
        victim = Path(folder, "agent_sync", file)
        assert code in victim.read_text(), f"{file} no longer holds {code!r}"
        victim.write_text(victim.read_text().replace(code, replacement))
        command = [sys.executable, "-m", "pytest", "-xq", "--timeout=25", "--tb=no", tests]
        printed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    found = re.search(r"^(?:FAILED|ERROR) \S+?::(\w+)", printed, re.MULTILINE)
    return found and found[1]


if __name__ == "__main__":
    failures = []
    for promise, *change in SABOTAGE:
        failures.append(first_failure(*change))
        print(f"Promise {promise}: {failures[-1] or 'NOT NOTICED'}", flush=True)
    sys.exit(not all(failures))
