"""Trains an ordinary job, and prints what its snapshots took. timed_snapshots.py JOB SECONDS"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import keras
import ordinary_jobs

from launcher.task.workers.snapshot_store import Encode, SnapshotStore

spent: list[float] = []
sizes: list[int] = []
save = SnapshotStore.save


def timed_save(store: SnapshotStore, number: int, encode: Encode, spent_s: float) -> None:
    """It waits until the snapshot is on the launcher's disk."""

    def measured() -> Iterator[bytes]:
        sizes.append(0)
        for part in encode():
            sizes[-1] += len(part)
            yield part

    began = time.monotonic()
    save(store, number, measured, spent_s)
    store.flush()
    spent.append(spent_s + time.monotonic() - began)


def stop_in_time(*_: Any, **__: Any) -> None:
    model.stop_training = time.monotonic() > began + seconds


SnapshotStore.save = timed_save  # type: ignore[assignment, method-assign]
(model, data), seconds, began = ordinary_jobs.made(sys.argv[1]), int(sys.argv[2]), time.monotonic()
model.compile("adam", ordinary_jobs.loss_of)
stopping = keras.callbacks.LambdaCallback(on_train_batch_end=stop_in_time)
model.fit(data, steps_per_epoch=100, epochs=10**6, verbose=0, shuffle=False, callbacks=[stopping])
print(
    json.dumps({"count": len(spent), "bytes": max(sizes), "share": sum(spent) / (time.monotonic() - began)})
)
