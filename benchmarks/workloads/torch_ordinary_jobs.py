"""As ordinary_jobs.py, in PyTorch, with DistributedDataParallel over Gloo if there are several workers.

Each worker loads its own rows, and normalises by them.
"""

import io
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import turns
from job_sizes import BATCH
from PIL import Image
from torch import nn

config = json.loads(os.environ["TF_CONFIG"])
workers, rank = len(config["cluster"]["worker"]), config["task"]["index"]
random = np.random.default_rng(rank)
torch.set_num_threads(1)
if workers > 1:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    meeting_place = f"file://{os.environ['LAUNCH_RUN_DIR']}/gloo"
    torch.distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=workers)


class Text(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(20000, 128), nn.Linear(128, 10)
        self.block = nn.TransformerEncoderLayer(128, 2, 256, dropout=0, batch_first=True)

    def forward(self, tokens: Any) -> Any:
        return self.out(self.block(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.out = nn.GRU(64, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, rows: Any) -> Any:
        return self.out(self.gru(rows)[1][0])


def encoded() -> bytes:
    image = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
    image.resize((640, 480), Image.Resampling.BILINEAR).save(file := io.BytesIO(), "jpeg", quality=95)
    return file.getvalue()


def loaded(photo: bytes) -> Any:
    image = np.asarray(Image.open(io.BytesIO(photo)).resize((72, 72), Image.Resampling.NEAREST), np.float32)
    top, left = random.integers(9, size=2)
    return torch.tensor(image[top : top + 64, left : left + 64][:, :: random.choice([-1, 1])] / 255).permute(
        2, 0, 1
    )


def made(job: str, rows: int) -> tuple[Any, Callable[[], Any]]:
    if job == "photos":
        photos = [encoded() for _ in range(rows)]
        stack = [
            nn.Conv2d(3, 16, 3, 2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
        ]
        return nn.Sequential(*stack, nn.Flatten(), nn.Linear(32, 10)), lambda: torch.stack(
            list(map(loaded, photos))
        )
    if job == "text":
        return Text(), torch.randint(20000, (rows, 128)).clone
    if job == "gru":
        return Recurrent(), torch.rand(rows, 32, 64).clone
    if job == "wide":
        stack = [each for _ in range(4) for each in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.Sequential(*stack, nn.Linear(1024, 10)), torch.rand(rows, 1024).clone
    stack = []
    for before, after in ((1, 32), (32, 64)):
        norm = nn.BatchNorm2d(after) if job == "batch norm" else nn.Identity()
        stack += [nn.Conv2d(before, after, 3), nn.ReLU(), norm, nn.MaxPool2d(2)]
    return nn.Sequential(*stack, nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, 10)), torch.rand(
        rows, 1, 28, 28
    ).clone


def train(job: str, goes_on: Callable[[], bool]) -> None:
    model, read = made(job, rows := BATCH[job] // workers)
    model = nn.parallel.DistributedDataParallel(model) if workers > 1 else model
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.randint(10, [rows])
    while True:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(read()), labels).backward()
        optimizer.step()
        if not goes_on():
            break


turns.serve(train)
