"""A whole run: its folder, its hosts, its loop and its report."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence

import launcher
from launcher import backends, plan
from launcher.agent import versions
from launcher.errors import InputError, LaunchError
from launcher.records.events import Failure, Message, Queued, RunEnded, Status
from launcher.records.protocol import KeyValue
from launcher.run_folder import RunFolder
from launcher.spec import resolved
from launcher.spec.address import LOCALHOST
from launcher.spec.model import TRAINING_JOBS
from launcher.supervisor import environment, everywhere
from launcher.supervisor.causes import referral
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.console import Console
from launcher.supervisor.fetching import Fetching
from launcher.supervisor.journal import Journal
from launcher.supervisor.links import Inbox, Links
from launcher.supervisor.loop import Loop
from launcher.supervisor.orders import Outcome, Release
from launcher.supervisor.policy import Policy
from launcher.supervisor.request import Request
from launcher.supervisor.signals import Signals
from launcher.supervisor.spawning import Spawner
from launcher.text import listing, plural

_LOOK_FOR_STOP_S = 0.2
_QUEUED_AFTER_S = 10
_SUSPENDED = "\nlaunch: tasks on other hosts go on, and end if this stays stopped for {:g} s\n"
Play = Callable[..., Outcome]  # a policy, to its end


def run_as_command(request: Request, folder: RunFolder, warnings: Sequence[str]) -> int:
    run = Run(request, folder)
    run.signals.install()
    return run.supervise(warnings=warnings).exit_code


class Run:
    is_reported = True

    def __init__(self, request: Request, folder: RunFolder) -> None:
        self._request, self._began = request, time.time()
        self._console = Console(request.quiet, request.verbose, shows_tasks=not request.detach)
        self._journal = Journal(folder, self._console)
        earlier = self._journal.ledger
        self._earlier_incarnations = earlier.incarnations
        self._run_id = (earlier.run and earlier.run.run_id) or _new_run_id()
        self._backend = backends.for_spec(request.spec)
        self._inbox: Inbox = queue.SimpleQueue()
        self._is_released = self._has_queued = False
        self.signals = Signals(self._post, self._backend.signals_every_process)
        # For a calling program that is the lead. It is called on the supervisor's thread, and must not block.
        self.on_key_value: Callable[[KeyValue], None] = lambda _: None
        self._lead = ""

    def send_as_lead(self, message: Message) -> None:
        """Any thread may call it once the cluster is ready. The store's answers go to `on_key_value`."""
        message.task = self._lead
        self._post(message)

    def release(self) -> None:
        """End a cluster that lives inside another program. Any thread may call it."""
        self._is_released = True
        self._post(Release())

    def supervise(
        self, on_ready: Callable[[plan.Cluster], None] = lambda _: None, warnings: Sequence[str] = ()
    ) -> Outcome:
        request, journal = self._request, self._journal
        journal.record(request.began(journal.redactor, self._run_id))
        journal.folder.write_spec(resolved.to_yaml(request.spec, {}, journal.redactor))
        for warning in (*warnings, *request.spec.warnings(), *environment.warnings(request.spec)):
            journal.notice(warning)
        if renamed := journal.folder.renamed:
            ours = [journal.folder.file(name).name for name in renamed]
            self._console.warn(f"{journal.folder.path} has its own {listing(renamed)}; ours: {listing(ours)}")
        if request.script and self.is_reported:
            threading.Thread(target=journal.keep_report_current, daemon=True).start()
        threading.Thread(target=self._look_for_stop, daemon=True).start()
        try:
            outcome = self._run_cluster(on_ready)
        except LaunchError as error:
            outcome = Outcome(error.exit_code, Failure(None, str(error)))
        finally:
            self._backend.release()
        status: Status = "failed" if outcome.failure else "succeeded"
        status = "interrupted" if outcome.is_interrupted else status
        journal.snapshots.close(are_needed=status != "succeeded")
        journal.record(RunEnded(status, outcome.exit_code, outcome.failure))
        self._report(outcome)
        self._console.close(keep_waiting=lambda: not (self.signals.first or outcome.is_interrupted))
        return outcome

    def _post(self, message: Message) -> None:
        self._inbox.put((None, message))

    def _look_for_stop(self) -> None:
        while not self._journal.has_ended.wait(_LOOK_FOR_STOP_S):
            if os.path.exists(self._journal.folder.stop_request):
                return self.signals.stop_gently()

    def _run_cluster(self, on_ready: Callable[[plan.Cluster], None]) -> Outcome:
        spec, backend, journal = self._request.spec, self._backend, self._journal
        waiter = backends.Waiter(self._keep_waiting, self._console.warn)
        planned = self._allocate(waiter)
        self._has_queued = True  # A later wait is for one host, and no place in a queue.
        if number := self.signals.first:
            return Outcome(128 + number, is_interrupted=True)
        if self._is_released:
            return Outcome()
        ours: dict[str, str | None] = {"tf-launch": launcher.__version__}
        ours |= {"TensorFlow": versions.tensorflow()} if backend.needs_our_tensorflow else {}
        is_script_once = self._is_script_once(planned)
        cluster = ClusterState(spec, planned, backend, ours, self._earlier_incarnations, is_script_once)
        links = Links(backend, self._inbox, self._request.host_program_fd)
        self.signals.local_agent = links.local_pid
        if set(cluster.hosts) != {LOCALHOST}:
            self.signals.on_suspend = _SUSPENDED.format(backend.patience_s)
        spawner = Spawner(self._request, cluster, links, journal, self._run_id)

        def play(policy: Policy, first: Message | None = None) -> Outcome:
            loop = Loop(policy, self._inbox, links, spawner, journal, self.on_key_value)
            return loop.run(lambda: on_ready(spawner.cluster_spec()), first)

        try:
            outcome = self._conduct(cluster, links, spawner, play)
            downloads = spawner.staging.downloads
            if (broken := downloads.broken) and backend.has_lasting_hosts and not outcome.is_interrupted:
                self._console.say(f"the transfer from {listing(broken)} broke; calling again")
                Fetching(backend, self._inbox, downloads, self._console).run(broken, were_sending=True)
        finally:
            links.close()
            spawner.staging.close()
        if not outcome.failure:
            return outcome
        has_other_hosts = spec.attaches or set(cluster.hosts) != {LOCALHOST}
        failure = spawner.with_missing_file(outcome.failure)
        return outcome._replace(failure=referral.with_doctor(failure, self._request, has_other_hosts))

    def _allocate(self, waiter: backends.Waiter) -> list[plan.Task]:
        spec, backend = self._request.spec, self._backend
        planned = backend.planned(with_script=bool(self._request.script))
        if self._request.script or not spec.data_parallel:
            return backend.allocate(planned, waiter)
        lead = next(task for task in plan.led_by_caller(planned) if task.lead)
        is_dealt_out = backend.counted_tasks_run_on and isinstance(spec.cluster[lead.job].tasks, int)
        if is_dealt_out or lead.machine != LOCALHOST:
            raise InputError(
                f"with `data_parallel`, this program is {lead.name}, and the spec puts that task on "
                f"{backend.counted_tasks_run_on if is_dealt_out else lead.machine}. List localhost first "
                "among the workers."
            )
        self._lead = lead.name
        return plan.led_by_caller(backend.allocate(planned, waiter))

    def _is_script_once(self, planned: Sequence[plan.Task]) -> bool:
        request = self._request
        workers = sum(task.job in TRAINING_JOBS for task in planned)
        if not (request.script and request.spec.data_parallel and workers > 1):
            return False
        if reason := everywhere.reason(request) or self._journal.ledger.why_everywhere:
            self._journal.notice(everywhere.line(reason))
        return not reason

    def _conduct(self, cluster: ClusterState, links: Links, spawner: Spawner, play: Play) -> Outcome:
        count = plural(sum(bool(task.job) for task in cluster.planned), "task")
        verb = "resuming with" if self._earlier_incarnations else "starting"
        self._console.say(f"{verb} {count}; the run folder is {self._journal.folder.path}")
        return play(Policy(cluster))

    def _keep_waiting(self, status: str) -> bool:
        if status:
            self._console.say(status)
        if not self._has_queued and time.time() - self._began > _QUEUED_AFTER_S:
            self._has_queued = True
            self._journal.record(Queued())
        return not (self.signals.first or self._is_released)

    def _report(self, outcome: Outcome) -> None:
        """Writes the report. A failure here does not change the job's own result."""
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
                console.show(terminal.summary(report, journal.folder.file("report.html"), stream=2))
            console.show(terminal.failure(report, stream=2))


def _new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
