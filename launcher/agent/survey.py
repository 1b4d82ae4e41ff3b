"""What `launch doctor` asks of a host, beyond its Hello."""

import contextlib
import platform
import shutil
from pathlib import Path

import psutil

from launcher.agent import cgroups, versions
from launcher.guard import sockets
from launcher.records.protocol import Surveyed
from launcher.staging import stage


def survey() -> Surveyed:
    memory = min(psutil.virtual_memory().total, cgroups.memory_limit() or 1 << 62)
    home = next(each for each in (stage.home(), *stage.home().parents, Path()) if each.is_dir())
    packages = {"Python": platform.python_version(), "Keras": versions.of("keras")}
    addresses = sorted(each for each in sockets.own_addresses() if not sockets.is_loopback(each))
    return Surveyed(packages, memory, shutil.disk_usage(home).free, addresses, _free_ports())


def _free_ports() -> tuple[int, int]:
    """The kernel's range of ephemeral ports."""
    with contextlib.suppress(OSError, ValueError):
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        return first, last
    return 49152, 65535
