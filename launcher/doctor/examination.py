"""The policy of `launch doctor`. Like a run's, it takes messages and returns orders.

It goes on past every problem with the hosts that are left, so that one examination finds them all.
"""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence

from msgspec.structs import replace

from launcher import plan
from launcher.doctor import pairs
from launcher.doctor.pairs import Pair
from launcher.doctor.results import HostResult, Results
from launcher.records import protocol
from launcher.records.events import Clock, Message
from launcher.supervisor import orders
from launcher.supervisor.causes import blame
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.hosts import HostState, mismatch
from launcher.supervisor.policy import Phase, Policy
from launcher.supervisor.tasks import State, TaskRecord
from launcher.text import listing, plural, task_name

_ANSWER_S = 30
_SERVERS_S, _ATTACHED_S = 20, 5
_ALL_REDUCE_S, _ALL_REDUCE_BYTES = 20, 8e6  # A slow link gets the time for that many bytes on top.
Steps = Iterator[None]  # It yields whenever it waits for messages.


class Examination(Policy):
    def __init__(self, cluster: ClusterState, is_on_loopback: bool) -> None:
        super().__init__(cluster)
        hosts = {
            name: HostResult(
                name, [each for each in cluster.planned if each.machine == name and each.has_process]
            )
            for name in cluster.hosts
        }
        self.results = Results(hosts, cluster.versions, is_on_loopback)
        self._token = os.urandom(16).hex()
        self._dialled: dict[Pair, protocol.Dialled] = {}
        self._sums: dict[str, protocol.AllReduce] = {}
        self._refusing: set[str] = set()  # hosts
        self._steps = self._examine()

    def handle(self, message: Message, at: orders.Instant, host: str = "") -> list[orders.Order]:
        hosts = self.results.hosts
        match message:
            case protocol.Hello():
                hosts[host].hello = message
                # A host with another TensorFlow is kept, so that its links are tested too.
                message = replace(message, tensorflow=self.results.versions.get("TensorFlow"))
            case protocol.Reserved():
                hosts[host].reserved = message
            case protocol.Surveyed():
                hosts[host].survey = message
            case Clock():
                hosts[message.host].clock = message
            case protocol.Dialled():
                self._dialled[host, message.peer] = message
            case protocol.Devices():
                task = self.cluster.tasks[message.task].plan
                hosts[host].devices[task.slot or task.name] = message
            case protocol.AllReduce():
                self._sums[message.task] = message
            case protocol.Refused(task=""):
                self._refusing.add(host)
        return super().handle(message, at, host)

    def _begin_connecting(self) -> None:
        for host in self.cluster.hosts.values():
            host.ports = plan.ports(self.cluster.planned, host.name)
            self.cluster.connect(host)

    def _after_connecting(self) -> Phase | None:
        return Phase.FINISHING if self.is_interrupted or next(self._steps, True) else None

    def _examine(self) -> Steps:
        cluster, timeout = self.cluster, self.cluster.spec.start_timeout
        yield from self._until(lambda: not any(host.is_joining for host in cluster.hosts.values()), timeout)
        for host in cluster.hosts.values():
            if host.is_joining:
                cluster.lose(
                    host, f"no answer within {timeout:g} s; if it is only slow, raise `start_timeout`"
                )
        yield from self._survey()
        yield from self._test_links()
        yield from self._start_tasks()
        for host in cluster.hosts_in(HostState.DOWN):
            self.results.hosts[host.name].problem = host.problem
        for fault in cluster.faults:
            if not fault.reason.startswith("lost with its host"):
                task = cluster.tasks.get(fault.task or "")
                words = [self._title(task) if task else "", fault.reason]
                last = blame.last_lines(task, 1) if task and fault.lost else ""
                self.results.failures.append(" ".join(filter(None, words)) + (last and f": {last}"))

    def _until(self, condition: Callable[[], object], timeout: float) -> Steps:
        deadline = self.cluster.now + timeout
        while not condition() and self.cluster.now < deadline:
            yield

    @property
    def _up(self) -> list[HostResult]:
        return [self.results.hosts[host.name] for host in self.cluster.hosts_in(HostState.READY)]

    def _send(self, host: str, message: Message) -> None:
        self.cluster.orders.append(orders.Send(host, message))

    # Hosts and links.

    def _survey(self) -> Steps:
        hellos = {host.name: host.hello for host in self._up if host.hello}
        for host in self._up:
            if task := next((each for each in host.tasks if each.address), None):
                host.address = self.cluster.backend.peer_host(task, hellos)
            ports = [] if self.results.is_on_loopback else self._ports(host)
            self._send(host.name, protocol.Survey(ports, self._token_of(host.name)))
        yield from self._until(lambda: all(host.survey for host in self._up), _ANSWER_S)
        for host in self._up:
            if not host.survey:
                self.cluster.lose(
                    self.cluster.hosts[host.name], f"did not describe itself within {_ANSWER_S} s"
                )

    def _token_of(self, host: str) -> str:
        """A token for each host, so that a name which resolves to the wrong host is noticed."""
        return f"{self._token}{list(self.results.hosts).index(host):08}"

    def _ports(self, host: HostResult) -> list[int]:
        """The ports to test: all that the spec fixes and one free one, as a firewall may pass only some."""
        assert host.reserved
        held = {task.address.port or 0: task.slot for task in host.tasks if task.address}
        return [host.reserved.ports[slot] for slot in held.values()]

    def _test_links(self) -> Steps:
        up, links = self._up, self.results.links
        if self.results.is_on_loopback or not up:
            return
        names = [host.name for host in up]
        lead = next((host.name for host in up if any(task.lead for task in host.tasks)), names[0])
        own = [(host.name, host.name) for host in up if len(host.tasks) > 1]
        wanted = [pair for pair in (*pairs.dialled(names, lead), *own) if self.results.hosts[pair[1]].address]
        if wanted:
            self.cluster.say(f"testing {plural(len(wanted), 'link')}", is_warning=False)
        links |= yield from self._dial(wanted, measures=False)
        for together in pairs.rounds(
            [each for each in pairs.measured(names) if each in links and not links[each].fault]
        ):
            links |= yield from self._dial(together, measures=True)
        # Slow links are measured again, in case it was a busy moment. If most are slow, it was not.
        for together in pairs.rounds(self.results.slow_links)[:4]:
            for pair, again in (yield from self._dial(together, measures=True)).items():
                links[pair] = max(links[pair], again, key=lambda each: each.bytes_per_s or 0)

    def _dial(
        self, wanted: Sequence[Pair], measures: bool
    ) -> Generator[None, None, dict[Pair, protocol.Dialled]]:
        self._dialled = {}
        for caller, name in wanted:
            peer = self.results.hosts[name]
            ports = self._ports(peer)[: 1 if measures else None]
            self._send(
                caller,
                protocol.Dial(name, peer.address, ports, self._token_of(name), measures, caller == name),
            )

        def have_answered() -> bool:
            down = {host.name for host in self.cluster.hosts_in(HostState.DOWN)}
            return all(pair in self._dialled or pair[0] in down for pair in wanted)

        yield from self._until(have_answered, _ANSWER_S)
        for caller, name in wanted:  # As when a name server does not answer.
            self._dialled.setdefault((caller, name), protocol.Dialled(name, [], fault="unknown name"))
        up = {host.name for host in self._up}
        return {pair: self._dialled[pair] for pair in wanted if up.issuperset(pair)}

    # TensorFlow.

    def _start_tasks(self) -> Steps:
        cluster = self.cluster
        if not (fit := {host.name for host in self._up if self._is_fit(host)}):
            return
        cluster.enrol(_as_servers(cluster.planned, fit), 0, 0)
        tasks = list(cluster.tasks.values())
        cluster.say(
            f"starting TensorFlow in {plural(sum(task.plan.has_process for task in tasks), 'task')}", False
        )
        cluster.spawn(tasks)

        def have_all(condition: Callable[[TaskRecord], bool]) -> bool:
            is_unable = any(not fault.task for fault in cluster.faults) and not self._refusing
            failed = {fault.task for fault in cluster.faults}
            return is_unable or all(
                condition(task) or task.name in failed or task.host in self._refusing for task in tasks
            )

        def has_looked(task: TaskRecord) -> bool:
            devices = self.results.hosts[task.host].devices
            return not task.plan.has_process or (task.plan.slot or task.name) in devices

        def serves(task: TaskRecord) -> bool:
            return task.state is State.SERVING or not task.plan.job

        yield from self._until(lambda: have_all(has_looked), cluster.spec.start_timeout)
        if not have_all(has_looked):
            late = listing([self._title(task) for task in tasks if not has_looked(task)], 4)
            self.results.failures.append(
                f"{late} did not import TensorFlow within {cluster.spec.start_timeout:g} s. "
                "If that is only slow, as on a busy network disk, raise `start_timeout`."
            )
        elif not any(link.fault for link in self.results.links.values()):
            yield from self._until(
                lambda: have_all(serves), _ATTACHED_S if cluster.spec.attaches else _SERVERS_S
            )
            if not have_all(serves):
                self.results.failures += [self._why_silent(task) for task in tasks if not serves(task)][:8]
            elif not cluster.faults:
                yield from self._all_reduce(tasks)

    def _is_fit(self, host: HostResult) -> bool:
        assert host.hello
        is_open = host.hello.unguardable and not (self.cluster.spec.expose or self.results.is_on_loopback)
        return not (is_open or mismatch(host.hello, self.results.versions))

    def _title(self, task: TaskRecord) -> str:
        return f"{task.plan.slot or task.name} on {task.plan.machine}"

    def _why_silent(self, task: TaskRecord) -> str:
        if task.plan.run == "attached":
            return (
                f"{task.name} does not answer at {task.address}. Start it with `launch serve`, and list this "
                "machine under `clients` in its spec."
            )
        return (
            f"the server of {self._title(task)} does not answer at {task.address}. If callers were turned "
            "away, the network changes their addresses: give each host an `address`, or add `expose: true`."
        )

    def _all_reduce(self, tasks: Sequence[TaskRecord]) -> Steps:
        attached = {task.name: str(task.address) for task in tasks if task.plan.run == "attached"}
        asked = [task for task in tasks if (task.plan.lead if attached else task.plan.job)]
        for task in asked:
            self.cluster.tell(task, protocol.AllReduce(attached))
        rates = [link.bytes_per_s for link in self.results.links.values() if link.bytes_per_s]
        timeout = _ALL_REDUCE_S + _ALL_REDUCE_BYTES / min(rates, default=float("inf"))

        def wrong() -> list[TaskRecord]:
            return [task for task in asked if task.name in self._sums and self._sums[task.name].problem]

        yield from self._until(
            lambda: len(self._sums) == len(asked) or wrong() or self.cluster.faults, timeout
        )
        if failed := wrong():
            problem = self._sums[failed[0].name].problem
            self.results.failures.append(f"the all-reduce failed in {self._title(failed[0])}: {problem}")
        elif len(self._sums) == len(asked):
            self.results.all_reduce = (
                len(attached or asked),
                max(each.seconds for each in self._sums.values()),
            )
            self.results.attached = self._sums[asked[0].name].servers
        elif not self.cluster.faults:
            self.results.failures.append(
                f"the all-reduce did not end within {timeout:.0f} s. Two hosts whose link was not tested "
                "may not reach each other. In a spec with fewer hosts, every pair is tested."
            )


def _as_servers(planned: Sequence[plan.Task], hosts: set[str]) -> list[plan.Task]:
    """The tasks of these hosts as servers, numbered anew."""
    kept, counts = [], Counter[str]()
    for task in planned:
        if task.run == "attached":
            kept.append(task)
        elif task.machine in hosts:
            name = task_name(task.job, counts[task.job]) if task.job else task.name
            kept.append(replace(task, name=name, index=counts[task.job], run="server"))
            counts[task.job] += 1
    return kept
