"""Bringing a lost task back alone, on its address, while the others go on."""

import math
import signal
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from launcher import plan
from launcher.records import protocol
from launcher.records.events import Message, Replaced, Returned, Steps, Training
from launcher.spec.model import TRAINING_JOBS
from launcher.supervisor import orders
from launcher.supervisor.causes import joining
from launcher.supervisor.causes.blame import Fault
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.hosts import HostRecord, HostState
from launcher.supervisor.tasks import State, TaskRecord

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30
_HEALTHY_AFTER_S = 30
_RECONNECT_EVERY_S = 3
_SUSPECT_FOR_S = 60


class BackOff:
    """The pause before a restart: none after work was done, and ever longer while the start keeps failing."""

    def __init__(self) -> None:
        self._failures = 0

    def next_pause_s(self, ran_s: float, has_stepped: bool) -> float:
        if has_stepped or ran_s >= _HEALTHY_AFTER_S:
            self._failures = 0
            return 0
        self._failures += 1
        return float(min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(self._failures - 1, 10)))


@dataclass
class Restarts:
    """The spec's budget of restarts, which replacements also draw on, and the numbers of the processes."""

    limit: int
    used: int = 0
    incarnation: int = 0  # of the next process. Unlike `used`, it never goes back.

    @property
    def left(self) -> int:
        return self.limit - self.used

    def spend(self, count: int = 1) -> None:
        self.used += count
        self.incarnation += count

    def refund(self) -> None:
        """A replacement did not help, so the restart that follows it costs nothing more."""
        self.used -= 1


@dataclass
class _Awaited:
    incarnation: int
    restarts: int
    due: float
    deadline: float  # on the cluster's `start_clock`


class Replacements:
    """Replaces the tasks that are lost during one attempt, and tells the lead which workers it has."""

    def __init__(self, cluster: ClusterState, restarts: Restarts) -> None:
        self.awaited: dict[str, _Awaited] = {}
        self._cluster, self._restarts = cluster, restarts
        self._losses: dict[str, tuple[Fault, float]] = {}  # and when the task was last away
        self._back_offs: dict[str, BackOff] = defaultdict(BackOff)
        self._stepped: set[str] = set()
        self._rosters: list[protocol.Roster] = []
        # Scripts that share collectives take in no new member.
        self._has_collectives = cluster.spec.data_parallel

    def observe(self, message: Message) -> None:
        if isinstance(message, Steps):
            self._stepped.add(message.task)
        elif isinstance(message, Training) and message.way in ("shared", "strategy"):
            self._has_collectives = True

    def can_mend(self) -> bool:
        """Whether every fault is a loss that can be replaced, within the budget."""
        faults = self._cluster.faults
        return _cost(faults) <= self._restarts.left and all(map(self._is_replaceable, faults))

    def are_all_steps(self, faults: list[Fault]) -> bool:
        """Whether all are faults of workers that only compute steps. Such a loss sets off no other fault."""
        tasks = (self._cluster.tasks.get(fault.task or "") for fault in faults)
        return all(task and task.plan.run == "steps" for task in tasks)

    def forget_needless_losses(self) -> None:
        """Drops the losses of workers once the script has ended, since it has no more steps for them."""
        cluster = self._cluster
        if cluster.faults and cluster.where(lambda task: task.plan.lead and task.has_finished):
            cluster.faults = [fault for fault in cluster.faults if not self.are_all_steps([fault])]

    @property
    def holds_up_the_job(self) -> bool:
        return not self._can_do_without(self.awaited)

    def publish_roster(self) -> None:
        cluster = self._cluster
        if plan.is_script_once([task.plan for task in cluster.tasks.values()]):
            has_restarts_left = self._restarts.left > 0
            self._publish(protocol.Roster(self._members(), not self.holds_up_the_job, has_restarts_left))

    def do_with_the_rest(self) -> None:
        """Lets a stopping script go on with the workers that are left, so that it can end a step and save."""
        if self._rosters:
            last, members = self._rosters[-1], self._members()
            if not last.is_enough or last.members != members:
                self._publish(protocol.Roster(members, True, self._cluster.spec.restarts > 0))

    def _publish(self, roster: protocol.Roster) -> None:
        text = msgspec.json.encode(roster).decode()
        self._cluster.orders.append(orders.Publish(roster.key(len(self._rosters)), text))
        self._rosters.append(roster)

    def _members(self) -> list[protocol.Member]:
        present = [
            task
            for task in self._cluster.where(lambda task: task.plan.job in TRAINING_JOBS)
            if task.plan.lead or (task.name not in self.awaited and task.state < State.FROZEN)
        ]
        present.sort(key=lambda task: (TRAINING_JOBS.index(task.plan.job), task.plan.index))
        return [
            protocol.Member(each.plan.job, each.plan.index, str(each.address), each.incarnation)
            for each in present
        ]

    def _can_do_without(self, absent: Collection[str]) -> bool:
        """Whether the absent tasks only compute steps, and every job keeps its `min_tasks`."""
        tasks, jobs = self._cluster.tasks, self._cluster.spec.cluster
        present = Counter(task.plan.job for task in tasks.values() if task.name not in absent)
        return all(
            each.run == "steps" and present[each.job] >= (jobs[each.job].min_tasks or math.inf)
            for each in (tasks[name].plan for name in absent)
        )

    def _is_overdue(self, name: str) -> bool:
        """Whether the task is late, and the job cannot do without the tasks that are late."""
        cluster = self._cluster
        if cluster.now < cluster.sent_files_at + cluster.spec.start_timeout:
            return False
        late = {each for each, awaited in self.awaited.items() if cluster.start_clock >= awaited.deadline}
        return name in late and not self._can_do_without(late)

    def _is_replaceable(self, fault: Fault) -> bool:
        task = self._cluster.tasks.get(fault.task or "")
        job = self._cluster.spec.cluster.get(task.plan.job) if task else None
        if not (task and job and fault.lost and not fault.consequence) or self._is_overdue(task.name):
            return False
        is_bound = self._has_collectives and task.plan.job != "evaluator"
        return task.plan.run == "steps" or (job.replace and not is_bound)

    def begin(self) -> None:
        """Takes the cluster's faults, ends their tasks, and schedules a replacement for each."""
        cluster, restarts = self._cluster, self._restarts
        faults, cluster.faults = cluster.faults, []
        restarts.spend(_cost(faults))
        for name, fault in {fault.task or "": fault for fault in reversed(faults)}.items():
            task = cluster.tasks[name]
            ran_s = cluster.now - self._losses[name][1] if name in self._losses else float("inf")
            has_stepped = name in self._stepped or (not task.is_script and name not in self.awaited)
            pause_s = self._back_offs[name].next_pause_s(ran_s, has_stepped)
            self._stepped.discard(name)
            self._losses[name] = fault, cluster.now
            due = cluster.now + pause_s
            grace_s = cluster.spec.grace_period if fault.is_eviction and task.is_script else 0
            deadline = cluster.start_clock + pause_s + grace_s + cluster.spec.start_timeout
            self.awaited[name] = _Awaited(restarts.incarnation, restarts.used, due, deadline)
            if grace_s:
                cluster.abandon(task, grace_s)
            else:
                cluster.tell(task, protocol.Signal(signal.SIGKILL))
            cluster.record(Replaced(fault.reason, task=name), fault.time)
            cluster.say(
                f"{name}: {fault.reason}. Replacing it{f' in {pause_s:g} s' if pause_s else ''} while the "
                f"others go on: restart {restarts.used} of {restarts.limit}."
                + " Its script starts again from its first line."
                * task.is_script
            )
        self.publish_roster()

    def advance(self) -> None:
        cluster = self._cluster
        for name, awaited in list(self.awaited.items()):
            task = cluster.tasks[name]
            host = cluster.hosts[task.host]
            if task.incarnation == awaited.incarnation and task.state >= State.READY:
                self._welcome(task)
                self.publish_roster()
            elif self._is_overdue(name):
                cluster.faults.append(joining.never_back(task, host.problem, cluster.spec, cluster.time))
            elif why := self._why_to_give_up(host):
                cluster.lose(host, why)
            elif task.state is not State.GONE or cluster.now < awaited.due:
                continue
            elif host.state is HostState.DOWN:
                awaited.due = cluster.now + _RECONNECT_EVERY_S
                cluster.connect(host)
            elif host.state is HostState.READY:
                # A roster tells the others of a new address, such as a new pod's. A ClusterSpec cannot.
                is_movable = task.plan.run == "steps" and not cluster.backend.has_lasting_hosts
                same = TaskRecord(task.plan, task.host, awaited.incarnation, awaited.restarts, task.address)
                cluster.tasks[name] = (
                    cluster.new_record(task.plan, awaited.incarnation, awaited.restarts)
                    if is_movable
                    else same
                )
                cluster.spawn([cluster.tasks[name]])
        for name, awaited in self.awaited.items():  # The pause between tries is not for a host that is back.
            if cluster.hosts[cluster.tasks[name].host].state is HostState.RESERVING:
                awaited.due = min(awaited.due, cluster.now)

    def _why_to_give_up(self, host: HostRecord) -> str:
        cluster = self._cluster
        if host.is_joining and cluster.start_clock - host.called_at >= cluster.spec.start_timeout:
            return f"no answer within {cluster.spec.start_timeout:g} s"
        is_saving = cluster.where(lambda task: task.host == host.name and task.is_script and task.is_alive)
        return host.eviction if host.state is HostState.READY and not is_saving else ""

    def _welcome(self, task: TaskRecord) -> None:
        cluster = self._cluster
        del self.awaited[task.name]
        self._losses[task.name] = self._losses[task.name][0], cluster.now
        cluster.record(Returned(task=task.name))
        if task.state is State.READY:
            cluster.go(task)
        if task.plan.lead:  # Its host watches the servers, and may be a new one.
            for server in cluster.where(lambda each: each.plan.is_server and each.state <= State.SERVING):
                cluster.probe(server)

    def recent(self) -> list[Fault]:
        """The losses that are still being mended, or were a short while ago."""
        now = self._cluster.now
        return [
            fault
            for name, (fault, away_at) in self._losses.items()
            if name in self.awaited or now - away_at < _SUSPECT_FOR_S
        ]

    def suspects(self, faults: list[Fault]) -> list[Fault]:
        """The latest loss, if all faults are consequences. The job may have failed for want of it."""
        return self.recent()[-1:] if all(fault.consequence for fault in faults) else []


def _cost(faults: list[Fault]) -> int:
    """How many restarts the faults cost. Tasks that were lost with one host cost one."""
    return len({fault.incident for fault in faults})
