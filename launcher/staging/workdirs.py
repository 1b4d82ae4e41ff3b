"""Where the job's files are on each host: on a shared disk, or in a copy that we send and take back."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.records import protocol
from launcher.run_folder import RunFolder
from launcher.spec.address import LOCALHOST
from launcher.staging import sharing
from launcher.staging.copy import Copy
from launcher.staging.downloads import GONE, Downloads
from launcher.staging.listing import Item
from launcher.staging.source import Source
from launcher.staging.transfer import Progress, ToReceiver, ToSender
from launcher.staging.uploads import Send, Uploads, unreadable
from launcher.text import plural, size

# What a host's tasks may read: a script the whole job, and a server the files that `send` names.
Needs = Literal["job", "data", "nothing"]
Heard = protocol.Reserved | protocol.Finish | ToReceiver | ToSender


class Workdir(NamedTuple):
    script: str
    cwd: str
    run_dir: str
    staged: bool = False
    module_root: str = ""


class Staging:
    def __init__(
        self,
        source: Source,
        script: str,
        folder: RunFolder,
        line_to: Callable[[str], Send],
        say: Callable[[str], None],
        notice: Callable[[str], None],
        has_lasting_hosts: bool,
    ) -> None:
        self._has_lasting_hosts = has_lasting_hosts
        self._folder, self._line_to, self._say, self._notice = folder, line_to, say, notice
        self._source, self._script, self._cwd = source, script, os.getcwd()
        self.uploads, self.downloads = Uploads(line_to, say), Downloads(folder, say, has_lasting_hosts)
        self._challenges: dict[str, sharing.Challenge] = {}  # by host, until it answers
        self._copies: dict[Needs, Copy] = {}
        self._copied_to: dict[str, tuple[Copy, Path]] = {}  # by host, with its stage

    def proofs(self, host: str) -> dict[str, list[protocol.Proof]]:
        """What the host must find to share the job's code, the working directory and the run folder."""
        if host == LOCALHOST:
            return {}
        self._withdraw(host)
        cwd, run = Path(self._cwd), Path(self._here.run_dir)
        challenge = self._challenges[host] = sharing.Challenge([run, cwd])
        proof = functools.cache(challenge.proof)
        return {"code": list(map(proof, self._source.code_folders)), "cwd": [proof(cwd)], "run": [proof(run)]}

    def prepare(self, host: str, reserved: protocol.Reserved, needs: Needs, cwd: str | None) -> Workdir:
        """Chooses the host's folders, and uploads what it lacks. `cwd` is the spec's `workdir`."""
        workdir, copy = (self._here, None) if host == LOCALHOST else self._place(reserved, needs, cwd)
        if reserved.has_copy and self._copied_to.get(host, [None])[0] is copy:
            copy = None
        if workdir.staged and (copy or not reserved.has_copy) and host not in self.uploads:
            self._upload(host, reserved, copy)
        elif workdir.staged and reserved.has_copy:
            self.downloads.expect(host, reserved.stage)
        return workdir

    def receive(self, host: str, message: Heard) -> None:
        if isinstance(message, protocol.Reserved):
            self._withdraw(host)
        elif isinstance(message, ToSender):
            self.uploads.hear(host, message)
        else:
            self.downloads.hear(host, message, self._line_to(host))

    def status(self, is_live: bool) -> str:
        """The progress line of the transfers that are under way, if any are."""
        return self.uploads.status(is_live) or self.downloads.status(is_live)

    def close(self) -> None:
        """Removes our token files, cancels uploads, and says which files have not come back."""
        for host in list(self._challenges):
            self._withdraw(host)
        self.uploads.call_off()
        for text in self.downloads.close():
            self._notice(text)

    def left_out(self, host: str, error: str) -> str | None:
        copy, stage = self._copied_to.get(host, (None, Path()))
        return copy.left_out(error, stage) if copy else None

    @property
    def _here(self) -> Workdir:
        return Workdir(self._script, self._cwd, os.path.abspath(self._folder.path))

    def _withdraw(self, host: str) -> None:
        if challenge := self._challenges.pop(host, None):
            challenge.withdraw()

    def _place(
        self, reserved: protocol.Reserved, needs: Needs, wanted: str | None
    ) -> tuple[Workdir, Copy | None]:
        source, shared, stage = self._source, reserved.shared, Path(reserved.stage)
        script, cwd, run_dir = self._here[:3]
        if needs == "nothing" or (needs == "data" and (wanted or "cwd" in shared or not source.named)):
            return Workdir("", wanted or (cwd if "cwd" in shared else "~"), run_dir), None
        if "run" not in shared:
            run_dir = str(stage / "run")
        # An image may hold the same files as our read-only folder, but what is written there would be lost.
        has_code = needs == "job" and "code" in shared and (self._has_lasting_hosts or "run" in shared)
        if has_code and ("cwd" in shared or not source.named):
            if wanted or "cwd" not in shared:
                script, cwd = str(source.file or script), wanted or str(source.folder)
            return Workdir(script, cwd, run_dir, "run" not in shared, str(source.module_root or "")), None
        copy = self._copy(needs)

        def copied(path: Path) -> str:
            return str(stage / copy.name_of(path))

        own_cwd = source.cwd if source.cwd.is_relative_to(source.root) else source.root
        if needs == "data":
            return Workdir("", copied(own_cwd), run_dir, True), copy
        if source.file and (wanted or os.path.isabs(script) or own_cwd != source.cwd):
            script = copied(source.file)
        module_root = copied(source.module_root) if source.module_root else ""
        return Workdir(script, wanted or copied(own_cwd), run_dir, True, module_root), copy

    def _copy(self, needs: Needs) -> Copy:
        """The list of files to send, which is made once for all hosts."""
        if needs not in self._copies:
            try:
                self._copies[needs] = Copy(self._source, has_code=needs == "job")
            except OSError as error:
                raise unreadable(error) from None
        return self._copies[needs]

    def _upload(self, host: str, reserved: protocol.Reserved, copy: Copy | None) -> None:
        is_new = not reserved.has_copy
        if is_new and host in self.downloads.stages:
            self._notice(GONE.format(host))
        earlier_output = self.downloads.files_of(host)

        def items() -> Iterator[Item]:
            # What the job wrote comes last, so that it wins over a file of the same name.
            yield from copy.items() if copy else ()
            yield from earlier_output.lend() if is_new else ()

        def on_counted(progress: Progress) -> None:
            if copy:
                amount = f"{plural(progress.files, 'file')}, {size(progress.size)}"
                self._say(f"sending {copy} to {host}: {amount}{copy.remark}")

        def on_arrival() -> None:
            reserved.has_copy = True
            self.downloads.expect(host, reserved.stage)
            if copy:
                self._copied_to[host] = copy, Path(reserved.stage)

        self.uploads.begin(host, items, on_counted, on_arrival)
