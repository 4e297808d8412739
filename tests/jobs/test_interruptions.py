"""Runs that are killed, starved or doubled."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from gbc_webmix import convert
from tests.support.run import COMMAND, hashes, one_message, refusal, succeeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses process groups and resource limits")
OPTIONS = ("--shard-size", "1MB", "--limit", "2700", "--workers", "2")  # some fifty files, from two shards


@pytest.fixture(scope="module")
def unbroken(large, tmp_path_factory):
    convert(large, out := tmp_path_factory.mktemp("unbroken"), shard_size="1MB", limit=2700)
    return hashes(out)


class Run:
    """A conversion, stopped by SIGSTOP once it has finished some files, so that no test races it."""

    def __init__(self, source, out):
        command = [COMMAND, "convert", source, out, *OPTIONS]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        while len(list(out.glob("parquet/*/*.parquet"))) < 4:
            assert self.process.poll() is None
            time.sleep(0.002)
        self.signal_all(signal.SIGSTOP)
        self.workers = psutil.Process(self.process.pid).children()
        assert len(self.workers) == 2 and not list(out.rglob("manifest.json"))

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self):
        self.signal_all(signal.SIGCONT)
        stdout, stderr = self.process.communicate(timeout=60)  # returns once no worker holds the pipes
        deadline = time.monotonic() + 10
        while any(map(alive, self.workers)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return subprocess.CompletedProcess([], self.process.returncode, stdout, stderr)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_resumes(source, out, unbroken):
    assert not list(out.rglob("manifest.json")) and not (out / "README.md").exists()
    finished = {path: path.stat().st_mtime_ns for path in out.rglob("*.parquet")}
    assert f"kept {len(finished)} " in succeeds("convert", source, out, *OPTIONS, fresh=True)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert hashes(out) == unbroken


@pytest.mark.parametrize("whole_group", [True, False])
def test_ctrl_c(large, out, unbroken, whole_group):
    run = Run(large, out)
    run.signal_all(signal.SIGINT) if whole_group else run.process.send_signal(signal.SIGINT)
    result = run.end()
    assert result.returncode == 130 and "Traceback" not in result.stderr
    assert not list((out / "parquet").rglob(".*"))
    assert_resumes(large, out, unbroken)


@pytest.mark.parametrize("whole_group", [True, False])
def test_kill_9(large, out, unbroken, whole_group):
    run = Run(large, out)
    run.signal_all(signal.SIGKILL) if whole_group else run.process.kill()
    assert run.end().returncode == -signal.SIGKILL
    assert_resumes(large, out, unbroken)


def test_a_dead_worker(large, out, unbroken):
    run = Run(large, out)
    run.workers[0].kill()
    message = one_message(run.end())
    assert ".parquet: a worker process died" in message and "--workers" in message
    assert_resumes(large, out, unbroken)


def test_a_second_run_on_one_output_is_refused(large, out, unbroken):
    run = Run(large, out)
    assert "another run is writing" in refusal("convert", large, out, *OPTIONS, fresh=True)
    assert run.end().returncode == 0
    assert hashes(out) == unbroken


@pytest.mark.parametrize("to", ["parquet", "arrow"])
def test_a_full_disk(large, out, to):
    import resource

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # or Python 3.11 may keep half a compiled module
    message = refusal("convert", large, out, "--to", to, *OPTIONS, preexec_fn=no_room, env=env)
    assert f".{to}: cannot write" in message and "Free some space" in message
    assert hashes(out) == {}
