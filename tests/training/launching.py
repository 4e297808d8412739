"""Start a job of several ranks on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.data import ROOT

ON_THE_CPU = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_module(folder, *arguments):
    """Return the exit status and the output of `python -m`. A job that hangs is killed with all its processes."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with (folder / "output").open("w") as output:
        job = psutil.Popen(command, env=os.environ | ON_THE_CPU, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            job.wait(240)
        except psutil.TimeoutExpired:
            for process in [*job.children(recursive=True), job]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    return job.returncode, (folder / "output").read_text()
