"""Where this process stands in a job: its rank, its DataLoader worker, and its share of the machine.

Streams ask too, and they work without torch, so it is consulted only if the program has imported it.
"""

import os
import re
import sys

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import usable_cores
from gbc_shards.training.arguments import checked_integer


def find_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size: those given, else the job's."""
    job = _job_ranks()
    if world_size is None:
        world_size = job[1] if job else 1
    world_size = checked_integer("world_size", world_size, 1)
    if rank is None and world_size > 1:
        if not job:
            raise GbcError(f"`world_size` is {world_size}, but no launcher says which rank this is. Give `rank` too.")
        rank = job[0]
    return checked_integer("rank", rank or 0, 0, world_size - 1), world_size


def loader_worker() -> tuple[int, int]:
    """Return how many DataLoader workers there are and which this is, or zeros outside one."""
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data and torch_data.get_worker_info()
    return (worker.num_workers, worker.id) if worker else (0, 0)


def rank_cores() -> int:
    """Return this rank's share of the machine's cores, which is at least one."""
    cores = usable_cores()
    # Slurm may have bound this task to its share already, which must not be divided again.
    of_all_ranks = _variable("SLURM_CPUS_ON_NODE") or cores
    return max(1, min(cores, of_all_ranks // _local_ranks()))


def has_own_gpu() -> bool:
    """Whether the current GPU is this rank's, so that pinning memory touches no other rank's.

    Every process begins on GPU 0, and stays there until the program or its framework selects another.
    """
    from torch import cuda

    if cuda.device_count() == 1 or (cuda.is_initialized() and cuda.current_device() != 0):  # type: ignore[no-untyped-call]
        return True
    local_rank = _variable("LOCAL_RANK")
    if local_rank is None:
        local_rank = (_job_ranks() or (0, 1))[0] % _local_ranks()
    return local_rank == 0


def _job_ranks() -> tuple[int, int] | None:
    """The rank and the world size of the process group, else those that a launcher has set."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    return None if rank is None or world_size is None else (rank, world_size)


def _local_ranks() -> int:
    """How many ranks share this machine."""
    stated = _variable("LOCAL_WORLD_SIZE")  # by torchrun and accelerate
    if stated:
        return stated
    tasks = _variable("SLURM_STEP_TASKS_PER_NODE") or 1  # by srun
    if tasks > 1:
        return tasks
    # Lightning's launcher states only the world size. It starts a rank for each GPU, or else all on the CPU.
    job, torch = _job_ranks(), sys.modules.get("torch")
    world_size = job[1] if job else _variable("WORLD_SIZE") or 1
    if world_size == 1:
        return 1
    gpus = torch.cuda.device_count() if torch else 0
    return min(gpus or world_size, max(1, world_size // (_variable("SLURM_NNODES") or 1)))


def _variable(name: str) -> int | None:
    """The number that a variable begins with. Slurm writes 4 tasks on each of 2 nodes as `4(x2)`."""
    number = re.match(r"\d+", os.environ.get(name, ""))
    return int(number[0]) if number else None
