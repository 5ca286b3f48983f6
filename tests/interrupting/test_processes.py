import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from agent_sync import AbortError, CancellationToken, interruptible
from tests.interrupting.support import LONG, Pids, is_alive, stop, stopped_block
from tests.support import eventually, in_thread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="descendants are found in /proc")

SCRIPTS = {
    "children": "sleep 60 & echo $! >> {0}; wait",
    "an orphan that holds the pipe": "sleep 60 & echo $! >> {0}",
    "a daemon": "(setsid sleep 60 >/dev/null 2>&1 & echo $! >> {0}); sleep 60",
    "a child with no environment": "env -i sh -c 'echo $$ >> {0}; exec sleep 60'; true",
    "a shell that keeps forking": "while :; do sleep 60 & echo $! >> {0}; sleep 0.001; done",
}


@pytest.fixture
def pids(tmp_path):
    return Pids(tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_commands_whole_tree_is_killed(pids, name):
    stop(lambda: subprocess.run(SCRIPTS[name].format(pids.path), shell=True, capture_output=True), pids.read)
    assert pids.all_end()


def test_os_system(pids):
    stop(lambda: os.system(SCRIPTS["children"].format(pids.path)), pids.read)
    assert pids.all_end()
    outside = [os.system(command) for command in ("exit 3", "kill -9 $$")]
    with interruptible():
        assert [os.system(command) for command in ("exit 3", "kill -9 $$")] == outside


def test_output_that_was_cut_short_is_not_taken_for_whole(pids):
    token = CancellationToken()
    in_thread(lambda: eventually(pids.read) and token.cancel())
    with pytest.raises(AbortError), interruptible(token):
        process = subprocess.Popen(SCRIPTS["children"].format(pids.path), shell=True, stdout=subprocess.PIPE)
        process.stdout.readline()
    with process:
        assert pids.all_end()


def test_a_process_from_outside_is_killed_only_if_it_is_waited_for():
    with subprocess.Popen(["sleep", "60"]) as process:
        stop(lambda: time.sleep(LONG))
        assert process.poll() is None
        stop(process.wait)
        assert process.wait() == -signal.SIGKILL


def test_a_multiprocessing_child_that_is_joined():
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[LONG])
    process.start()
    stop(process.join)
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_a_process_pool_that_ends_with_the_block(pids):
    def legacy():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(os.system, SCRIPTS["children"].format(pids.path)).result()

    stop(legacy, pids.read)
    assert pids.all_end()


def test_nothing_starts_after_the_cancel_except_in_clean_up(tmp_path):
    with pytest.raises(AbortError), stopped_block():
        try:
            subprocess.run(["touch", tmp_path / "late"])
        finally:
            subprocess.run(["touch", tmp_path / "cleaned"], check=True)
    assert os.listdir(tmp_path) == ["cleaned"]


def test_what_a_finished_command_or_a_finished_block_left_running_is_kept(pids):
    def legacy():
        subprocess.run(f"sleep 60 & echo $! >> {pids.path}", shell=True)
        done.set()
        time.sleep(LONG)

    done, token = threading.Event(), CancellationToken()
    stop(legacy, done.is_set)
    with interruptible(token):
        process = subprocess.Popen(["sleep", "60"])
    token.cancel()
    with process:
        for pid in (*pids.read(), process.pid):
            assert is_alive(pid)
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("wait", [subprocess.Popen.wait, lambda process: process.stdout.read()], ids=["wait", "read"])
def test_ctrl_c_kills_the_tree(pids, wait):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, before)
        with pytest.raises(KeyboardInterrupt), interruptible():
            script = f"sleep 60 & echo $! >> {pids.path}; sleep 0.1; kill -INT {os.getpid()}; wait"
            wait(stack.enter_context(subprocess.Popen(script, shell=True, stdout=subprocess.PIPE)))
        assert pids.all_end()


def test_commands_work_as_usual_until_then():
    with interruptible():
        done = subprocess.run("cat; echo $A; exit 2", shell=True, input=b"in ", capture_output=True, env={"A": "env"})
        assert (done.stdout, done.returncode) == (b"in env\n", 2)
        with pytest.raises(subprocess.TimeoutExpired):
            subprocess.run(["sleep", "60"], timeout=0.02)
        with pytest.raises(FileNotFoundError):
            subprocess.run(["/no/such/program"])
