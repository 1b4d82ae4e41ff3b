"""The lead's groups, one after another. A failure ends one, and the next step forms the next."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable

import msgspec

from launcher.collectives.group import Group, Store, lost
from launcher.data_parallel.commands import Failure
from launcher.data_parallel.devices import Devices
from launcher.data_parallel.roles import Role
from launcher.internals.collectives import EagerContext
from launcher.records.protocol import Member, Roster
from launcher.spec.address import Address
from launcher.text import task_name

# The context in which the lead opens its port. It may choose that port.
Opening = Callable[[], contextlib.AbstractContextManager[int | None]]
_TRIES_WITH_A_ROSTER = 3


class _Invitation(msgspec.Struct):
    generation: int
    members: list[Member]


class Generations:
    def __init__(self, role: Role, store: Store, devices: Devices | None = None) -> None:
        self.role, self._store, self._devices = role, store, devices
        self.group: Group | None = None
        self._generation = 0
        self._invitations: Counter[str] = Counter()

    def fail(self, failure: Failure) -> Failure:
        """Ends the group on all workers. Returns the first failure that any of them had."""
        group, self.group = self.group, None
        try:
            first = self._store.offer(self._failure_key, msgspec.json.encode(failure).decode())
        finally:
            if group:
                group.abort()
                group.close()
        return msgspec.json.decode(first, type=Failure) if first else failure

    @property
    def _failure_key(self) -> str:
        return f"group {self._generation} failed"

    def _next_key(self, job: str, index: int, incarnation: int) -> str:
        self._invitations[name := f"invitation {task_name(job, index)} {incarnation}"] += 1
        return f"{name} {self._invitations[name]}"

    def _new_group(self, members: list[Member]) -> Group:
        names = [task_name(each.job, each.index) for each in members]
        machines = [Address.parse(each.address).machine for each in members]
        self.group = Group(names, machines, names.index(task_name(self.role.job, self.role.index)))
        return self.group

    def _enable(self, members: list[Member]) -> EagerContext:
        cluster = {job: list(addresses) for job, addresses in self.role.cluster.items()}
        for each in members:
            cluster[each.job][each.index] = each.address
        return EagerContext.beside_script(cluster, self.role.job, self.role.index)

    def _join(self, group: Group, context: EagerContext | None) -> Group:
        self._store.watch(self._failure_key, lambda _: group.abort())
        group.join(self._store, self._generation, context)
        if self._devices:
            self._devices.attach(group, self._generation)
        return group


class WorkerGenerations(Generations):
    def join_next(self, incarnation: int) -> Group:
        """Waits until the lead has a step for this worker."""
        text = self._store.wait(self._next_key(self.role.job, self.role.index, incarnation)) or ""
        invitation = msgspec.json.decode(text, type=_Invitation)
        self._generation, group = invitation.generation, self._new_group(invitation.members)
        return self._join(group, self._enable(invitation.members) if group.spans_hosts else None)


class LeadGenerations(Generations):
    """Forms each group from the supervisor's latest roster, and invites its members."""

    def __init__(
        self,
        role: Role,
        store: Store,
        opening: Opening = contextlib.nullcontext,
        devices: Devices | None = None,
    ) -> None:
        super().__init__(role, store, devices)
        self._opening: Opening | None = opening
        self._port: int | None = None
        self._rosters = self._tries = 0
        self._latest: Roster | None = None
        self._formed_from: Roster | None = None
        self._has_ended = False
        self._changed = threading.Condition()
        store.watch(Roster.key(0), self._take_roster)

    @property
    def is_outdated(self) -> bool:
        return self._formed_from is not self._latest

    @property
    def outlives_a_loss(self) -> bool:
        return bool(self._formed_from and self._formed_from.has_restarts_left) and not self._has_ended

    def may_try_again(self) -> bool:
        """Whether to form another group after a loss. A broken network never changes the roster."""
        self._tries = 0 if self.is_outdated else self._tries + 1
        return self.outlives_a_loss and self._tries < _TRIES_WITH_A_ROSTER

    def join_next(self) -> Group:
        if self._devices:
            self._devices.enable()  # Workers with a GPU wait for the lead's decision.
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or (self._latest and self._latest.is_enough))
            if self._has_ended or not self._latest:
                raise lost("the cluster has ended")
            self._formed_from, self._generation = self._latest, self._generation + 1
            group = self._new_group(members := self._latest.members)
        # The lead's server resolves the group, so it has to be the first to forget the earlier one.
        context = self._open(members) if group.spans_hosts else None
        invitation = msgspec.json.encode(_Invitation(self._generation, self._with_port(members))).decode()
        for each in members[1:]:
            self._store.offer(self._next_key(each.job, each.index, each.incarnation), invitation)
        return self._join(group, context)

    def _open(self, members: list[Member]) -> EagerContext:
        opening, self._opening = self._opening or contextlib.nullcontext, None
        with opening() as port:
            self._port = self._port or port
            return self._enable(self._with_port(members))

    def _with_port(self, members: list[Member]) -> list[Member]:
        own = Address.parse(members[0].address)
        address = str(own._replace(port=self._port or own.port))
        return [msgspec.structs.replace(members[0], address=address), *members[1:]]

    def _take_roster(self, text: str | None) -> None:
        with self._changed:
            self._has_ended = text is None
            self._latest = msgspec.json.decode(text, type=Roster) if text else None
            present = set(self._latest.members if self._latest else ())
            group, roster = self.group, self._formed_from
            if group and roster and not present.issuperset(roster.members):
                group.abort()
            self._rosters += 1
            self._changed.notify_all()
        if text:
            self._store.watch(Roster.key(self._rosters), self._take_roster)
