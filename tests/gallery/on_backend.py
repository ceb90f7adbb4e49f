"""Lets one program run on gloo and on NCCL. TEST_BACKEND says which."""

import os
import time

import torch
import torch.distributed as dist

BACKEND = os.environ.get("TEST_BACKEND", "gloo")
rank = int(os.environ["RANK"])
device = torch.device("cuda", rank) if BACKEND == "nccl" else torch.device("cpu")
_CYCLES_A_SECOND = 1.5e9


def choose_device():
    """Each thread has to."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def join(is_connected=True, backend=BACKEND, **options):
    choose_device()
    dist.init_process_group(backend, **options)
    if is_connected:  # on gloo, a rank that leaves at once fails a peer that is still connecting
        connect(dist.group.WORLD)


def connect(*groups, pairs=()):
    """NCCL blocks the host in a group's first collective, and in a pair's first transfer."""
    one = torch.ones(1, device=device)
    for group in groups:
        dist.all_reduce(one, group=group)
    for sender, receiver in pairs:
        if rank in (sender, receiver):
            dist.send(one, receiver) if rank == sender else dist.recv(one, sender)
    one.item()


def busy(seconds):
    """Keeps the device busy. On a GPU, the host goes on at once."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
    else:
        time.sleep(seconds)
