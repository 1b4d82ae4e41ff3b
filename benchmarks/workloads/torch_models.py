"""As keras_models.py, in PyTorch, with DistributedDataParallel over Gloo if there are several workers."""

import itertools
import json
import os
import statistics
import time

import torch
from model_shapes import CLASSES, EPOCHS, MODELS, ROWS_EACH

config = json.loads(os.environ["TF_CONFIG"])
addresses, rank = config["cluster"]["worker"], config["task"]["index"]
torch.set_num_threads(1)
if addresses[1:]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting_place = f"file://{os.environ['LAUNCH_RUN_DIR']}/gloo"
    torch.distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=len(addresses))


def step_ms(name: str) -> float:
    shape, widths, steps = MODELS[name]
    if name == "lstm":
        hidden = [torch.nn.LSTM(shape[-1], widths[0], len(widths), batch_first=True)]
        hidden[0].register_forward_hook(lambda _layer, _inputs, outputs: outputs[0][:, -1])
    else:
        pairs = itertools.pairwise([*shape, *widths])
        hidden = [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model = torch.nn.Sequential(*hidden, torch.nn.Linear(widths[-1], CLASSES))
    model = torch.nn.parallel.DistributedDataParallel(model) if addresses[1:] else model
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(ROWS_EACH * steps, *shape), torch.randint(CLASSES, [ROWS_EACH * steps])
    ends = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(ROWS_EACH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends)) / steps * 1000


print(json.dumps({name: step_ms(name) for name in MODELS}))
