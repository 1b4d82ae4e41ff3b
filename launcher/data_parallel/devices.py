"""Whether a group sums on its GPUs, which takes collective ops in the context that runs its steps.

Enabling those replaces a context's devices, so it has to come before the first variable. Enabling them anew
after a failure frees what other threads' ops are using. So it is done once, on a port of its own, and a later
group sums on the hosts. NCCL picks its own ports too.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.collectives.group import Group, Store
from launcher.collectives.on_devices import DeviceSums
from launcher.data_parallel.roles import Role
from launcher.internals import collectives as internals
from launcher.spec.address import Address
from launcher.spec.model import TRAINING_JOBS

_CLUSTER, _FAILED = "devices", "devices failed"
_NO_DEVICE = "", ""
_OFFER_S = 60
_LONGEST_REASON = 300


class Devices:
    """One worker's part in that decision. `all_reduce` is the spec's key, and only the lead warns."""

    def __init__(self, role: Role, store: Store, all_reduce: str, warn: Callable[[str], None]) -> None:
        self._role, self._store, self._all_reduce, self._warn = role, store, all_reduce, warn
        self._is_decided = self._is_enabled = False

    @property
    def kind(self) -> str:
        """The type of device on which this worker would sum, or "" to sum in the host's memory."""
        if self._all_reduce != "host" and tf.config.get_visible_devices("GPU"):
            return "GPU"
        return "CPU" if self._all_reduce == "ring" else ""

    def enable(self) -> bool:
        """Enables collective ops if all workers can. Returns True if this call has opened a port."""
        if self._is_decided:
            return False
        self._is_decided = True
        role, store, kind = self._role, self._store, self.kind
        is_able = bool(kind) and internals.is_untouched()
        if kind and not is_able:
            self._fall_back("the program's TensorFlow was not started for this cluster")
        own = json.dumps([kind, self._reserve()] if is_able else _NO_DEVICE)
        is_able &= store.offer(f"device {role.rank}", own) == own  # Or this worker replaces a lost one.
        if not role.rank:
            store.offer(_CLUSTER, self._cluster() if is_able else "")
        if is_able and (cluster := store.wait(_CLUSTER)):
            internals.enable_for_script(json.loads(cluster), role.job, role.index)
            self._is_enabled = True
        return self._is_enabled

    def attach(self, group: Group, generation: int) -> None:
        """Has a new group sum on devices, if it is the first group and all its workers are enabled."""
        enabled = group.all_gather_ints([self._is_enabled]).sum() if generation == 1 else 0
        if enabled == len(self._role.names):
            self._is_enabled = self._try_out(group)
        elif self._is_enabled:
            self._is_enabled = False
            self._fall_back("an error in a step or a change of workers has ended TensorFlow's collective ops")

    def attach_to_scripts(self, group: Group, strategy: Any) -> None:
        """Like `attach`, for a script that runs on every worker and so has collective ops already."""
        kinds = group.all_gather(self.kind)
        if not (kinds[0] and self._are_alike(kinds)):
            return
        is_asked_for = self._all_reduce == "ring" or (strategy and internals.asks_for_nccl(strategy))
        if (strategy or group.spans_hosts) and not is_asked_for:  # A failed trial would end the job.
            self._fall_back("the script runs on every worker, and has no strategy that asks for NCCL")
        else:
            self._try_out(group)

    def _reserve(self) -> str:
        from launcher.ports import Reservations

        self._ports = Reservations()
        port = self._ports.reserve(None)
        self._ports.make_way()
        return str(Address.parse(self._role.cluster[self._role.job][self._role.index])._replace(port=port))

    def _cluster(self) -> str:
        role = self._role
        offers = []
        for rank, name in enumerate(role.names):
            if not (text := self._store.wait(f"device {rank}", _OFFER_S)):
                self._fall_back(f"{name} was not there at the start")
                return ""
            offers.append(json.loads(text))
        if not self._are_alike([each for each, _ in offers]):
            return ""
        addresses = (address for _, address in offers)
        jobs = (job for job in TRAINING_JOBS if job in role.cluster)
        return json.dumps({job: [next(addresses) for _ in role.cluster[job]] for job in jobs})

    def _are_alike(self, kinds: list[str]) -> bool:
        if odd := [name for name, kind in zip(self._role.names, kinds, strict=True) if kind != kinds[0]]:
            self._fall_back(f"only one of {self._role.names[0]} and {odd[0]} has a GPU")
        return not odd

    def _try_out(self, group: Group) -> bool:
        role, hint = self._role, "ring" if self._all_reduce == "ring" else "nccl"
        if hint == "nccl" and not group.spans_hosts:  # The run's listeners are tied to that device.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        group.on_devices = sums = DeviceSums(role.job, role.index, self.kind, hint, group.rank, group.size)
        group.barrier()
        self._store.watch(_FAILED, lambda _: sums.abort())
        if failure := sums.try_out():
            text = f"a trial sum failed on {group.names[group.rank]}: {' '.join(failure.split())}"
            failure = self._store.offer(_FAILED, text[:_LONGEST_REASON]) or text
        if failure := max(group.all_gather(failure)):
            group.on_devices = None
            self._fall_back(failure.rstrip("."))
        return not failure

    def _fall_back(self, why: str) -> None:
        if not self._role.rank:
            way = "TensorFlow's ring" if self._all_reduce == "ring" else "NCCL"
            self._warn(f"sums go through the hosts' memory instead of {way}, because {why}")
