"""A whole run: its folder, its hosts, its loop and its report."""

import contextlib
import importlib
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import launcher
from launcher import backends, plan
from launcher.agent import versions
from launcher.errors import LaunchError
from launcher.events import FORMAT, Failure, Message, RunBegan, RunEnded, Status
from launcher.run_folder import RunFolder
from launcher.spec import resolved
from launcher.spec.address import LOCALHOST
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.console import Console
from launcher.supervisor.journal import Journal
from launcher.supervisor.links import Inbox, Links
from launcher.supervisor.loop import Loop
from launcher.supervisor.orders import Outcome, Release
from launcher.supervisor.policy import Policy
from launcher.supervisor.request import Request
from launcher.supervisor.signals import Signals
from launcher.supervisor.spawning import Spawner
from launcher.text import encodable, plural

_SUSPENDED = "\nlaunch: tasks on other hosts go on, and end if this stays stopped for {:g} s\n"
_OPEN_PORTS = (
    "warning: this cluster spans hosts, so its ports are open to its network, and TensorFlow runs "
    "whatever anybody sends to them. Use a network that you trust."
)


def run_in_foreground(request: Request) -> int:
    run = Run(request)
    run.signals.install()
    # The report's libraries load while the tasks import TensorFlow.
    threading.Thread(target=importlib.import_module, args=["launcher.reports"], daemon=True).start()
    return run.supervise().exit_code


class Run:
    def __init__(self, request: Request) -> None:
        self._request, self._began = request, time.time()
        folder = RunFolder.create(request.out, Path(request.script).stem or "cluster")
        self._console = Console(request.quiet, request.verbose)
        self._journal = Journal(folder, self._console)
        self._backend = backends.for_spec(request.spec)
        self._inbox: Inbox = queue.SimpleQueue()
        self._is_released = False
        self.signals = Signals(self._post, self._backend.signals_every_process)

    def release(self) -> None:
        """End a cluster that lives inside another program. Any thread may call it."""
        self._is_released = True
        self._post(Release())

    def supervise(self, on_ready: Callable[[plan.Cluster], None] = lambda _: None) -> Outcome:
        request, spec, journal = self._request, self._request.spec, self._journal
        command = [encodable(word) for word in resolved.without_secrets([request.script, *request.arguments])]
        version = launcher.__version__
        journal.record(RunBegan(FORMAT, version, command, spec.backend, request.trace, time=self._began))
        with contextlib.suppress(OSError):  # The event log reports a full disk.
            journal.folder.write("spec.yaml", resolved.to_yaml(spec, {}))
        for warning in spec.warnings():
            journal.notice(warning)
        try:
            outcome = self._run_cluster(on_ready)
        except LaunchError as error:
            outcome = Outcome(error.exit_code, Failure(None, str(error)))
        finally:
            self._backend.release()
        status: Status = "failed" if outcome.failure else "succeeded"
        status = "interrupted" if outcome.is_interrupted else status
        journal.record(RunEnded(status, outcome.exit_code, outcome.failure))
        self._report(outcome)
        self._console.close(keep_waiting=lambda: not (self.signals.first or outcome.is_interrupted))
        return outcome

    def _post(self, message: Message) -> None:
        self._inbox.put((None, message))

    def _run_cluster(self, on_ready: Callable[[plan.Cluster], None]) -> Outcome:
        spec, backend, journal = self._request.spec, self._backend, self._journal
        nodes = backend.allocate(self._keep_waiting)
        if number := self.signals.first:
            return Outcome(128 + number, is_interrupted=True)
        if self._is_released:
            return Outcome()
        planned = plan.tasks(spec, nodes, with_script=bool(self._request.script))
        ours = {"tf-launch": launcher.__version__, "TensorFlow": versions.tensorflow()}
        cluster, links = ClusterState(spec, planned, backend, ours), Links(backend, self._inbox)
        self.signals.local_agent = links.local_pid
        if set(cluster.hosts) != {LOCALHOST}:
            self._console.warn(_OPEN_PORTS)
            self.signals.on_suspend = _SUSPENDED.format(spec.freeze_timeout)
        count = plural(sum(bool(task.job) for task in planned), "task")
        self._console.say(f"starting {count}; the run folder is {journal.folder.path}")
        spawner = Spawner(self._request, cluster, links, journal)
        loop = Loop(Policy(cluster), self._inbox, links, spawner, journal)
        outcome = loop.run(lambda: on_ready(spawner.cluster_spec()))
        spawner.staging.tell_what_stays()
        return outcome

    def _keep_waiting(self, status: str) -> bool:
        if status:
            self._console.say(status)
        return not (self.signals.first or self._is_released)

    def _report(self, outcome: Outcome) -> None:
        """The job's own result stands, whatever happens here."""
        try:
            self.signals.is_reporting = True
            self._publish()
            self.signals.is_reporting = False
        except (Exception, KeyboardInterrupt) as error:
            self.signals.is_reporting = False
            why = f"could not be made ({error!r})" if isinstance(error, Exception) else "was interrupted"
            self._console.warn(f"the report {why}. `launch report {self._journal.folder.path}` tries again.")
            if failure := outcome.failure:
                self._console.warn(f"{failure.task or 'the cluster'}: {failure.reason}")

    def _publish(self) -> None:
        from launcher import reports
        from launcher.reports import terminal

        journal, console = self._journal, self._console
        report = reports.publish(journal.folder, journal.ledger, console.warn)
        if self._request.script:
            journal.warn_once(*report.warnings)
            if not console.quiet:
                console.show(terminal.summary(report, journal.folder.path, stream=2))
            console.show(terminal.failure(report, stream=2))
