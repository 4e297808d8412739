"""Two real ranks on gloo: one is killed in the middle of an epoch, and the job resumes under another launcher."""

import json
import sys

import pytest

from tests.support import data
from tests.training.launching import free_port, run_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
SCRIPT = """
import gc, json, os, signal, sys
gc.disable()  # collections take a quarter of the time that the libraries need to start and to end
from pathlib import Path
import torch, torch.distributed as dist
import gbc_webmix

launcher, source, folder, workers, last_step = sys.argv[1], sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:])
model = torch.nn.Linear(3, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.01)
if launcher == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
else:
    dist.init_process_group("gloo")
batches = gbc_webmix.loader(source, batch_size=4, size=8, crop="random", num_workers=workers)
if launcher == "accelerate":
    model, optimiser, steps = accelerator.prepare(model, optimiser, batches)
else:
    model, steps = torch.nn.parallel.DistributedDataParallel(model), batches
gc.freeze()
gc.enable()

if (folder / "saved").exists():
    batches.load_state_dict(json.loads((folder / "saved").read_text()))
for epoch in range(batches.epoch, 2):
    for step, batch in enumerate(steps, 1):
        model(batch["image"].float().mean((2, 3)) / 255).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        with (folder / f"rank{dist.get_rank()}").open("a") as log:
            print(json.dumps([epoch, batch["key"]]), file=log)
        if step == last_step:
            if not dist.get_rank():
                (folder / "saved").write_text(json.dumps(batches.state_dict()))
            dist.barrier()
            if dist.get_rank():
                os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
"""


def launch(launcher, script, *arguments):
    command = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        # It starts several processes only under this flag, and the script then asks for the CPU.
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 "
        "--main_process_ip 127.0.0.1 --main_process_port",
    }[launcher]
    return run_module(script.parent, *command.split(), free_port(), script, launcher, *arguments)


def test_a_kill_and_a_resume(tmp_path):
    source = data.write_graphs(tmp_path / "rows", [data.simple_graph()] * 41)  # five full steps, and one row
    (script := tmp_path / "train.py").write_text(SCRIPT)
    status, output = launch("torchrun", script, source, tmp_path, 2, 2)
    assert status and "SIGKILL" in output, output
    status, output = launch("accelerate", script, source, tmp_path, 1, 0)
    assert not status, output
    logs = [list(map(json.loads, (tmp_path / f"rank{rank}").read_text().splitlines())) for rank in range(2)]
    assert [epoch for epoch, _ in logs[0]] == [epoch for epoch, _ in logs[1]] == [0] * 6 + [1] * 6
    for wanted in range(2):
        keys = [key for log in logs for epoch, keys in log if epoch == wanted for key in keys]
        assert sorted(keys) == sorted(f"k{number}" for number in range(41))
