"""A mount namespace in which every disk is under an overlay, whose changes are kept in memory.

They vanish with the trial's last process. The new root starts empty, and nothing is put into it but overlays,
read-only mounts, the kernel's own folders and our scratch folders.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import stat
import struct
import tempfile
import warnings
from pathlib import Path
from typing import Any

from launcher.internals import hooks
from launcher.task.isolation.libc import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CAPABILITIES_V3 = 0x20080522
_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))
_SMALL_BYTES = 1 << 24
_READY = b"."


def create(folder: Path, cwd: Path, real: list[Path], words: list[str]) -> str:
    """Makes the namespace and joins it, or returns why not. `real` folders are written for real.

    A child tries, since a process that was let into a user namespace and then may not mount cannot leave it.
    """
    (told, tell), (held, hold) = os.pipe(), os.pipe()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            os.close(hold)
            _Root(folder, _unshare(), _likely_outputs(cwd, words)).build(cwd, real)
            os.write(tell, _READY)
            os.read(held, 1)
        except Exception as error:
            os.write(tell, os.fsencode(f"it cannot be given an overlay ({error})"))
        finally:
            os._exit(0)
    os.close(tell)
    try:
        if (answer := os.read(told, 4096)) != _READY:
            return os.fsdecode(answer) or "it may not make a namespace"
        join(child, folder, cwd)
        return ""
    finally:
        for fd in (told, held, hold):
            os.close(fd)
        os.waitpid(child, 0)


def join(pid: int, folder: Path, cwd: Path) -> None:
    with open(f"/proc/{pid}/ns/user") as users, open(f"/proc/{pid}/ns/mnt") as mounts:
        if has_own_users := not os.path.samestat(os.fstat(users.fileno()), os.stat("/proc/self/ns/user")):
            call("setns", users.fileno(), _NEW_USERS)
        call("setns", mounts.fileno(), _NEW_MOUNTS)
    os.chroot(folder / "layers/root")
    os.chdir(cwd)
    if has_own_users:  # The script gets no more rights than it has in a run.
        call("capset", struct.pack("II", _CAPABILITIES_V3, 0), bytes(24))
    for name in ("rename", "replace"):
        hooks.around(os, name)(_rename)


def _rename(original: hooks.Function, src: Any, dst: Any, **folders: Any) -> None:
    """Renames, or copies: without root, a folder cannot be renamed, nor a file moved between overlays."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(dst)
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)


def _unshare() -> bool:
    """Enters a mount namespace. Returns whether it needed a user namespace, where the uid is kept."""
    with contextlib.suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return False
    user, group, here = os.geteuid(), os.getegid(), os.stat(".")
    # The overlay could not copy the files of such a folder, since it knows of no other group.
    if here.st_mode & stat.S_ISGID and here.st_gid != group:
        raise OSError("the working folder belongs to another group")
    call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _likely_outputs(cwd: Path, words: list[str]) -> set[Path]:
    """The folders in which the script is likely to write, and all their parents."""
    named = [word.rpartition("=")[2] for word in words]
    named += [value for value in os.environ.values() if value.startswith("/")]
    with contextlib.suppress(OSError):
        named += [entry.name for entry in os.scandir(cwd) if entry.is_symlink()]
    paths = (Path(os.path.realpath(each)) for each in (str(cwd), tempfile.gettempdir(), "/var/tmp", *named))
    return {each for path in paths for each in (path, *path.parents) if os.path.isdir(each)}


def _mount_points() -> set[Path]:
    def unescaped(text: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), text))

    return {
        Path(unescaped(line.split()[4])) for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
    }


def _sockets() -> set[Path]:
    lines = Path("/proc/net/unix").read_bytes().splitlines()
    return {Path(os.fsdecode(line[line.index(b" /") + 1 :])) for line in lines if b" /" in line}


def _mount(source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, options.encode() or None)


class _Root:
    def __init__(self, folder: Path, has_own_users: bool, outputs: set[Path]) -> None:
        self._layers, self._outputs = folder / "layers", outputs
        self._options = "userxattr" if has_own_users else "redirect_dir=on"
        self._points, self._numbers = _mount_points(), itertools.count()

    def build(self, cwd: Path, real: list[Path]) -> None:
        _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
        self._layers.mkdir()
        _mount("tmpfs", self._layers, "tmpfs", options="mode=700,size=25%")
        os.chdir(self._layers)
        os.umask(0)
        self._inside(Path("/")).mkdir()
        self._cover(Path("/"))
        for path in _sockets():  # Nobody listens at an overlay's copy, and user names may come from one.
            with contextlib.suppress(OSError):
                if path.is_socket():
                    _mount(path, self._inside(path.resolve()), flags=_BIND)
        for path in real:
            self._inside(path).mkdir(parents=True, exist_ok=True)
            _mount(path, self._inside(path), flags=_BIND)
        if os.access(cwd, os.W_OK):  # Some file systems cannot be under an overlay.
            tempfile.TemporaryFile(dir=self._inside(cwd)).close()

    def _inside(self, path: Path) -> Path:
        return self._layers / "root" / path.relative_to("/")

    def _cover(self, path: Path) -> None:
        inner = {each for each in self._points if path in each.parents}
        if path in _KERNELS:
            _mount(path, self._inside(path), flags=_BIND | _RECURSIVE)
            if (memory := path / "shm").is_dir() and not memory.is_symlink():
                self._cover(memory)
        elif not os.path.isdir(path):
            self._cover_file(path)
        elif self._overlay(path):
            for each in inner:
                if inner.isdisjoint(each.parents) and os.path.exists(each):
                    self._cover(each)
        elif inner:  # Only root may look under a mount, so each entry is covered by itself.
            self._cover_entries(path, inner)
        else:
            self._bind_read_only(path)

    def _cover_entries(self, path: Path, inner: set[Path]) -> None:
        _mount("tmpfs", self._inside(path), "tmpfs", options="mode=755")
        entries = {path / each.relative_to(path).parts[0] for each in inner}
        entries |= {each for each in self._outputs if each.parent == path != each}
        with contextlib.suppress(OSError):
            entries |= set(path.iterdir())
        for entry in entries:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # It has gone, or is hidden.
                if entry.is_symlink():
                    self._inside(entry).symlink_to(entry.readlink())
                elif os.path.exists(entry):
                    if entry.is_dir():
                        self._inside(entry).mkdir()
                    self._cover(entry)

    def _cover_file(self, path: Path) -> None:
        inside = self._inside(path)
        if not (path.is_file() and os.access(path, os.R_OK | os.W_OK) and path.stat().st_size < _SMALL_BYTES):
            if not inside.exists():
                inside.touch()
            self._bind_read_only(path)
        elif inside.exists():
            _mount(shutil.copy2(path, self._layers / str(next(self._numbers))), inside, flags=_BIND)
        else:
            shutil.copy2(path, inside)

    def _overlay(self, path: Path) -> bool:
        number = next(self._numbers)
        upper, work = Path(f"upper{number}"), Path(f"work{number}")
        work.mkdir()
        # Made now, since without root the overlay cannot copy a folder of another user's on the way to ours.
        for each in sorted({path} | {each for each in self._outputs if path in each.parents}):
            if self._points.isdisjoint({each, *each.parents} - {path, *path.parents}):
                allowed = stat.S_IRWXU if os.access(each, os.W_OK) else stat.S_IRUSR | stat.S_IXUSR
                (upper / each.relative_to(path)).mkdir(each.stat().st_mode & 0o1077 | allowed)
        lower = os.open(path, os.O_PATH)  # Its name could hold a comma.
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},{self._options}"
        try:
            _mount("overlay", self._inside(path), "overlay", options=options)
        except OSError:
            return False
        finally:
            os.close(lower)
        return True

    def _bind_read_only(self, path: Path) -> None:
        _mount(path, self._inside(path), flags=_BIND | _RECURSIVE)
        change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        target = bytes(self._inside(path))
        try:
            call("syscall", _MOUNT_SETATTR, _AT_CWD, target, _AT_RECURSIVE, change, len(change))
        except OSError as error:  # Callers ignore some OSErrors, and this mount is there and writable.
            raise RuntimeError(f"{path} cannot be made read-only: {error}") from error
