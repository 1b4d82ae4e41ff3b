"""The command that gives a host this machine's version of a package."""

import contextlib
import importlib.metadata
import json
import shlex
from urllib.parse import unquote, urlparse

from launcher.backends import Backend


def cure(backend: Backend, host: str, python: str, package: str, version: str) -> str:
    requirement, folder = _ours(version) if package == "tf-launch" else (f"{package.lower()}=={version}", "")
    if not backend.has_lasting_hosts:
        return f"Build the image again with this machine's {package}: pip install {shlex.quote(requirement)}"
    start = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    command = backend.shell_command(host, f"{start} -m pip install {shlex.quote(requirement)}")
    first = f"Copy {folder} there if the host lacks it, and run" if folder else "Run"
    return f"{first}: {command}"


def _ours(version: str) -> tuple[str, str]:
    """What tf-launch was installed from here (PEP 610), and its folder if that is on our disk."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(importlib.metadata.distribution("tf-launch").read_text("direct_url.json") or "")
        if vcs := origin.get("vcs_info"):
            return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}", ""
        if (url := urlparse(origin["url"])).scheme == "file":
            return unquote(url.path), unquote(url.path)
        return origin["url"], ""
    return f"tf-launch=={version}", ""
