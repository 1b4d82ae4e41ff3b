"""A run that starts its job several times on the same hosts, so that TensorFlow is imported only once."""

import re
from collections.abc import Callable, Mapping

from launcher.records.events import Clock, Event, RunBegan
from launcher.records.placement import Placement, Trial
from launcher.records.protocol import Hello
from launcher.run_folder import RunFolder
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.journal import Journal
from launcher.supervisor.links import Links
from launcher.supervisor.orders import Outcome, Release
from launcher.supervisor.policy import Policy
from launcher.supervisor.request import Request
from launcher.supervisor.run import Play, Run
from launcher.supervisor.spawning import Spawner

_REFUSED_WRITE = re.compile(
    "Permission denied|Read-only file system|readonly database|unable to open database|cross-device link"
    "|Value too large for defined|No space left|resource busy"
)
_WHERE_TO_WRITE = (
    "trials are kept from changing your files, which may be why this one failed. Have the script write "
    "under $LAUNCH_RUN_DIR, or not before its first steps are done."
)


class _Failed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Trials:
    def __init__(self, cluster: ClusterState, spawner: Spawner, journal: Journal, play: Play) -> None:
        self.planned, self.say = cluster.planned, journal.console.say
        self._cluster, self._spawner, self._folder, self._play = cluster, spawner, journal.folder, play
        self._count = 0

    @property
    def hosts(self) -> Mapping[str, Hello]:
        return {name: host.hello for name, host in self._cluster.hosts.items() if host.hello}

    def run(
        self, placement: Placement, step: str = "", spread: dict[str, float] | None = None
    ) -> list[Event]:
        """Runs one trial, and returns its events. With no `step`, it finds the main step and measures it."""
        self._count += 1
        self._spawner.placement = placement
        self._spawner.trial = Trial(self._count, spread or {}, step)
        earlier, start = list(self._folder.events(RunBegan, Clock)), self._folder.event_log.stat().st_size
        if (outcome := self._play(Policy(self._cluster, keeps_hosts=True))).exit_code:
            raise _Failed(outcome)
        return list(filter(None, [*earlier, *self._folder.events(start=start)]))


class Series(Run):
    """A run of trials. Its folder is scratch, so it has no report, and only a failure is shown."""

    is_reported = False

    def __init__(
        self, request: Request, folder: RunFolder, opening: str, work: Callable[[Trials], None]
    ) -> None:
        super().__init__(request, folder)
        self._console.shows_tasks = request.verbose
        self._console.warn(opening)
        self._work = work

    def _conduct(self, cluster: ClusterState, links: Links, spawner: Spawner, play: Play) -> Outcome:
        try:
            with links.kept_alive():
                self._work(Trials(cluster, spawner, self._journal, play))
            return Outcome()
        except _Failed as failed:
            return failed.outcome
        finally:
            play(Policy(cluster), Release())

    def _publish(self) -> None:
        from launcher.reports import terminal
        from launcher.timing.summary import summarise

        if (end := self._journal.ledger.end) and end.failure:
            self._console.show(terminal.failure(summarise(self._journal.ledger)[0], stream=2))
            if _REFUSED_WRITE.search(f"{end.failure.reason} {end.failure.details}"):
                self._console.warn(_WHERE_TO_WRITE)
