"""Runs the command in a fork of a process that has imported the libraries, which are most of a short run's time.

Each run is still a process of its own: it imports the project, runs the installed script and exits as Python does.
This file is both the client, `ForkServer`, and the program that it starts.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

LIBRARIES = (
    *("apsw", "duckdb", "filelock", "fsspec", "huggingface_hub.hf_api", "jinja2", "matplotlib.figure", "msgspec"),
    *("numpy.random", "pandas", "PIL.AvifImagePlugin", "pyarrow.compute", "pyarrow.parquet"),
    *("pydantic.type_adapter", "tqdm", "typer", "yaml"),
)
SET_IN_PASSING = {"PYTEST_CURRENT_TEST", "KMP_DUPLICATE_LIB_OK", "TORCHINDUCTOR_CACHE_DIR"}  # by pytest and libraries


class ForkServer:
    """Runs one script at a time."""

    def __init__(self):
        self.process, self.environment, self.is_free = None, None, sys.platform == "linux"
        atexit.register(self.stop)

    def run(self, command, cwd, timeout):
        """As `subprocess.run` with `capture_output` and `text`."""
        self.is_free = False  # for good, if the answer is never read
        environment = {name: value for name, value in os.environ.items() if name not in SET_IN_PASSING}
        if environment != self.environment:  # libraries read their variables as they are imported
            self.stop()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = subprocess.Popen([sys.executable, "-P", __file__], env=environment, text=True, **pipes)
            self.environment = environment
        with tempfile.TemporaryDirectory() as folder:
            outputs = [f"{folder}/stdout", f"{folder}/stderr"]
            print(json.dumps([command, os.path.abspath(cwd), outputs, timeout]), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            self.is_free = True
            if status == -signal.SIGALRM:
                raise subprocess.TimeoutExpired(command, timeout)
            return subprocess.CompletedProcess(command, status, *(Path(file).read_text() for file in outputs))

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()


def serve():
    """Returns only in a fork, with what that is to run."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does before it imports numpy
    for name in LIBRARIES:
        with suppress(ImportError):  # older versions of the libraries need fewer others
            import_module(name)
    gc.freeze()
    for request in sys.stdin:
        child = os.fork()
        if not child:
            return json.loads(request)
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit()


def become(command, cwd, outputs, timeout):
    for number, (file, mode) in enumerate([(os.devnull, "r"), (outputs[0], "a"), (outputs[1], "a")]):
        with open(file, mode) as opened:
            os.dup2(opened.fileno(), number)
    os.chdir(cwd)
    signal.alarm(timeout)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    become(*serve())
