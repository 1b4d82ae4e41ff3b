"""A whole run: its attempts, and its report."""

import contextlib
import importlib
import queue
import signal
import threading
import time
from collections.abc import Callable

import launcher
from launcher import plan
from launcher.errors import LaunchError
from launcher.events import FORMAT, AttemptEnded, Failure, RunBegan, RunEnded, Status
from launcher.protocol import USER_SIGNALS
from launcher.spec import resolved
from launcher.spec.address import LOCALHOST
from launcher.supervisor.attempt import Attempt, Outcome
from launcher.supervisor.context import Context, Request
from launcher.supervisor.roster import Roster
from launcher.text import encodable, plural

_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 30
_OPEN_PORTS = (
    "warning: this cluster spans hosts, so its ports are open to its network, and TensorFlow runs "
    "whatever anybody sends to them. Use a network that you trust."
)


def run_in_foreground(request: Request) -> int:
    context = Context(request)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
            signal.signal(number, context.on_signal)
    for number in USER_SIGNALS:
        signal.signal(number, context.pass_on)
    # The report's libraries load while the tasks import TensorFlow.
    threading.Thread(target=importlib.import_module, args=["launcher.reports"], daemon=True).start()
    return run(context).exit_code


def run(context: Context, on_ready: Callable[[Roster], None] = lambda _: None) -> Outcome:
    request, spec = context.request, context.spec
    command = [encodable(word) for word in resolved.without_secrets([request.script, *request.arguments])]
    context.record(
        RunBegan(FORMAT, launcher.__version__, command, spec.backend, request.trace, time=context.began)
    )
    with contextlib.suppress(OSError):  # The event log reports a full disk.
        context.folder.write("spec.yaml", resolved.to_yaml(spec, {}))
    try:
        outcome = _attempts(context, on_ready)
    except LaunchError as error:
        outcome = Outcome(error.exit_code, Failure(None, str(error)))
    finally:
        context.backend.release()
    status: Status = "failed" if outcome.failure else "succeeded"
    if context.signal and not (outcome.failure and spec.backend == "attach"):
        status, outcome = "interrupted", Outcome(128 + context.signal, outcome.failure)
    context.record(RunEnded(status, outcome.exit_code, outcome.failure))
    try:
        context.is_reporting = True
        _report(context)
        context.is_reporting = False
    except (Exception, KeyboardInterrupt) as error:  # The job's own result stands.
        context.is_reporting = False
        why = f"could not be made ({error!r})" if isinstance(error, Exception) else "was interrupted"
        context.console.warn(f"the report {why}. `launch report {context.folder.path}` tries again.")
        if failure := outcome.failure:
            context.console.warn(f"{failure.task or 'the cluster'}: {failure.reason}")
    context.console.close(keep_waiting=lambda: not context.signal)
    return outcome


def _attempts(context: Context, on_ready: Callable[[Roster], None]) -> Outcome:
    spec = context.spec
    nodes = context.backend.allocate(lambda status: _keep_waiting(context, status))
    planned = plan.tasks(spec, nodes, with_script=bool(context.request.script))
    outcome = Outcome()
    if any(task.machine != LOCALHOST and task.run != "attached" for task in planned):
        context.console.warn(_OPEN_PORTS)
    for number in range(spec.restarts + 1):
        if context.signal or context.dismissed:
            break
        count = plural(sum(bool(task.job) for task in planned), "task")
        context.console.say(f"starting {count}; the run folder is {context.folder.path}")
        outcome = Attempt(context, planned, number).run(on_ready)
        context.record(AttemptEnded(outcome.failure))
        if not (outcome.restart and outcome.failure) or context.signal:
            break
        pause_s = min(_LONGEST_BACK_OFF_S, _FIRST_BACK_OFF_S * 2 ** min(number, 10))
        context.console.warn(
            f"{outcome.failure.task or 'the cluster'}: {outcome.failure.reason}. "
            f"Restart {number + 1} of {spec.restarts} in {pause_s:g} s."
        )
        deadline = time.monotonic() + pause_s
        while not context.signal and (left_s := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                context.inbox.get(timeout=min(0.2, left_s))
    return outcome


def _keep_waiting(context: Context, status: str) -> bool:
    if status:
        context.console.say(status)
    return not (context.signal or context.dismissed)


def _report(context: Context) -> None:
    from launcher import reports
    from launcher.reports import terminal

    report = reports.publish(context.folder, context.ledger, context.console.warn)
    if context.request.script:
        context.warn_once(*report.warnings)
        if not context.console.quiet:
            context.console.show(terminal.summary(report, context.folder.path, stream=2))
        context.console.show(terminal.failure(report, stream=2))
