"""A task's place among the workers of a ClusterSpec."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.spec.model import TRAINING_JOBS
from launcher.text import task_name


class Role(NamedTuple):
    cluster: Mapping[str, Sequence[str]]
    job: str
    index: int  # type: ignore[assignment]

    @property
    def names(self) -> list[str]:
        """All the workers, the lead first."""
        return [task_name(job, at) for job in TRAINING_JOBS for at in range(len(self.cluster.get(job, ())))]

    @property
    def rank(self) -> int:
        return self.names.index(task_name(self.job, self.index))

    @property
    def has_peers(self) -> bool:
        return self.job in TRAINING_JOBS and len(self.names) > 1


def from_environment() -> Role:
    config = json.loads(os.environ["TF_CONFIG"])
    task = config.get("task", {})
    return Role(config["cluster"], task.get("type", ""), task.get("index", 0))
