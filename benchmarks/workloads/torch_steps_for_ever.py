"""steps_for_ever.py, for torchrun."""

import os
from pathlib import Path

import torch
from torch import distributed

attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
Path(f"pid{rank}").write_text(str(os.getpid()))
# torchrun's store outlives a restart, and would hand out the addresses of the attempt before.
store, _, size = next(distributed.rendezvous("env://"))
distributed.init_process_group(
    "gloo", store=distributed.PrefixStore(attempt, store), rank=rank, world_size=size
)
while True:
    distributed.all_reduce(torch.ones(1))
    if rank == 0:
        print(attempt, flush=True)
