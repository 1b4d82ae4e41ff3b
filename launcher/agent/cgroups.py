"""The CPU quota and the memory limit that hold for this process, under cgroup v1 or v2."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def quota_in_cores(proc: Path = Path("/proc/self")) -> float | None:
    """The smallest CPU quota of this process's cgroup and of those above it."""
    with contextlib.suppress(OSError):
        return min(filter(None, map(_quota, list(_folders(proc, "cpu")))), default=None)
    return None


def memory_limit(proc: Path = Path("/proc/self")) -> int | None:
    limits = []
    with contextlib.suppress(OSError):
        for folder in _folders(proc, "memory"):
            for name in ("memory.max", "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _folders(proc: Path, wanted: str) -> Iterator[Path]:
    memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
    groups = {name: path for _, names, path in memberships for name in names.split(",")}
    for line in (proc / "mountinfo").read_text(errors="surrogateescape").splitlines():
        (_, _, _, root, mount, *_), (kind, *_, options) = (half.split() for half in line.split(" - ", 1))
        controller = (
            "" if kind == "cgroup2" else wanted if kind == "cgroup" and wanted in options.split(",") else None
        )
        if controller in groups:
            group = PurePosixPath(groups[controller])  # A container's mount begins at its own group.
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, each) for each in (inner, *inner.parents))


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return quota / period if quota > 0 else None
    return None
