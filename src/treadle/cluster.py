"""Joining the other processes of a job, whoever started them: `--nproc`, torchrun, deepspeed or srun."""

import os
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from treadle import hardware
from treadle.errors import InputError, TreadleError
from treadle.ranks import Ranks

JOINING_SECONDS = 1800
PATIENCE = timedelta(days=30)  # for a rank that is tokenising or saving; one that dies closes its sockets at once


@contextmanager
def joined(device_name: str, needs_group: bool) -> Iterator[tuple[Ranks, torch.device]]:
    """This process's place in the job. `needs_group` makes a process group even if it is alone."""
    adopt_slurm(os.environ)
    rank, size, local_rank = (int(os.environ.get(name, default)) for name, default in _PLACE.items())
    device = hardware.choose_device(device_name, local_rank)
    if size == 1 and not needs_group:
        yield Ranks(), device
        return
    if device.type == "mps":
        raise InputError("torch has no distributed backend for mps. Use one process, or train.device=cpu.")
    ours = not dist.is_initialized()
    if ours:
        _initialize(rank, size, device)
    quick, patient = dist.new_group(backend="gloo"), dist.new_group(backend="gloo", timeout=PATIENCE)
    hosts = Ranks(rank, size, quick=quick, patient=patient).gather(socket.gethostname())
    ranks = Ranks(rank, size, hosts.count(hosts[rank]), quick, patient)
    if "OMP_NUM_THREADS" not in os.environ and ranks.local_size > 1:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), hardware.cores() // ranks.local_size)))
    try:
        yield ranks, device
    except BaseException:
        if ours and size == 1:  # other ranks may be in a collective, and taking the group down would wait for them
            dist.destroy_process_group()
        raise
    ranks.gather(None)  # nobody leaves while another still needs an answer
    for group in [None] if ours else [quick, patient]:
        dist.destroy_process_group(group)


_PLACE = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}


def adopt_slurm(environ: MutableMapping[str, str]) -> None:
    """Under srun, set torchrun's variables from Slurm's. A batch script has no step, and counts as one process."""
    if "WORLD_SIZE" in environ or int(environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    environ["RANK"], environ["WORLD_SIZE"] = environ["SLURM_PROCID"], environ["SLURM_STEP_NUM_TASKS"]
    sees_one_gpu = "," not in environ.get("CUDA_VISIBLE_DEVICES", ",")  # as with --gpus-per-task=1
    environ["LOCAL_RANK"] = "0" if sees_one_gpu else environ["SLURM_LOCALID"]
    environ.setdefault("MASTER_PORT", str(20_000 + int(environ["SLURM_JOB_ID"]) % 10_000))
    if "MASTER_ADDR" not in environ:
        try:
            command = ["scontrol", "show", "hostnames", environ["SLURM_STEP_NODELIST"]]
            environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError):
            raise InputError("scontrol could not name the job's first node. Export it as MASTER_ADDR.") from None


def _fresh_corner(store: dist.Store, rank: int, size: int) -> dist.Store:
    """torchrun 2.13 keeps its store across restarts, with the addresses of dead ranks in it, and its agents count
    restarts differently. So rank 0 hands a new prefix to each rank, in answer to a name that the rank has just made."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/asks/{rank}", name)
        name = store.get(f"treadle/answer/{name}").decode()
        store.set(f"treadle/{name}/heard/{rank}", "")
    deadline = time.monotonic() + JOINING_SECONDS
    for other in range(1, size) if rank == 0 else ():
        while not store.check([f"treadle/{name}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise TreadleError(f"Rank {other} did not join the job. See that node's output.")
            store.set(f"treadle/answer/{store.get(f'treadle/asks/{other}').decode()}", name)
            time.sleep(0.005)
    return dist.PrefixStore(name, store)


def _initialize(rank: int, size: int, device: torch.device) -> None:
    store: dist.Store
    if size == 1:
        store = dist.HashStore()
    elif meeting_file := os.environ.get("TREADLE_RENDEZVOUS_FILE"):  # from `--nproc`, which so needs no free port
        store = dist.FileStore(meeting_file, size)
    elif "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        store = _fresh_corner(next(dist.rendezvous("env://"))[0], rank, size)
    else:
        raise InputError(f"WORLD_SIZE is {size}, but MASTER_ADDR or MASTER_PORT is not set. Use torchrun or --nproc.")
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size, device_id=device if on_gpu else None
    )
