"""A Spec back to YAML, with its ports filled in and its secrets left out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from launcher import codec
from launcher.spec import fingerprints
from launcher.spec.model import Spec
from launcher.spec.secrets import REDACTED, Redactor


def to_yaml(spec: Spec, addresses: Mapping[str, list[str]], redactor: Redactor | None = None) -> bytes:
    data = to_data(spec, redactor or Redactor())
    for name, job in data["cluster"].items():
        job["tasks"] = job["tasks"] if spec.backend == "kubernetes" else addresses.get(name, job["tasks"])
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True).encode()


def to_data(spec: Spec, redactor: Redactor | None) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(codec.encode(spec))
    for name, job in data["cluster"].items():
        job["replace"] = job["replace"] or None
        if not spec.data_parallel:  # There `run: script` would put the script on every worker.
            job["run"] = "script" if spec.runs_script(name) else "server"
    if redactor:
        for section in (data, *data["cluster"].values()):
            for key in ("env", "task_env"):
                section[key] = {name: redactor.variable(name, value) for name, value in section[key].items()}
            section["args"] = redactor.arguments(section["args"])
        data["slurm"]["flags"] = redactor.arguments(data["slurm"]["flags"])
    pod = redactor.manifest(spec.kubernetes.pod) if redactor else spec.kubernetes.pod
    data = _without_blanks(data | {"kubernetes": _without_blanks(data["kubernetes"])})
    if pod:  # In a manifest, `{}` and null mean something.
        data["kubernetes"]["pod"] = pod
    return dict(data)


def flattened(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The nested data as one dict, with the dotted keys that `--set` takes."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def redacted_fingerprints(spec: Spec | None, arguments: Sequence[str] = ()) -> dict[str, str]:
    """Fingerprints of the redacted values: the spec's by key, and the arguments' by position."""
    whole, shown = (flattened(to_data(spec, each)) if spec else {} for each in (None, Redactor()))
    whole |= {str(at): word for at, word in enumerate(arguments)}
    shown |= {str(at): word for at, word in enumerate(Redactor().arguments(arguments))}
    return fingerprints.of(
        {key: value for key, value in whole.items() if value != shown[key] and REDACTED not in str(value)}
    )


def _without_blanks(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: _without_blanks(value) for key, value in data.items() if value not in (None, [], {})}
