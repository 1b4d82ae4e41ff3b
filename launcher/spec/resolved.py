"""A Spec back to YAML, with its ports filled in and its secrets left out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import yaml

from launcher.spec.model import Spec

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"secret|token(?!s|i[sz])|passw|passphrase|credential|private|cookie|webhook|api_?key|authoriz"
    r"|(?<![a-z])(key|pass|pwd|auth|pat|dsn)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*@|[?&;](token|key|sig|signature|password)=|PRIVATE KEY|^Bearer "
    r"|^(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ)[\w.-]{8}"
)


def to_yaml(spec: Spec, addresses: Mapping[str, list[str]]) -> bytes:
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(spec))
    for name, job in data["cluster"].items():
        job["tasks"] = addresses.get(name, job["tasks"])
        job["replace"] = job["replace"] or None
        job["run"] = "script" if spec.runs_script(name) else "server"
    for section in (data, *data["cluster"].values()):
        section["env"] = {name: _hidden(name, value) for name, value in section["env"].items()}
        section["args"] = without_secrets(section["args"])
    return yaml.safe_dump(_without_blanks(data), sort_keys=False, allow_unicode=True).encode()


def without_secrets(arguments: Iterable[str]) -> list[str]:
    kept, flag = [], ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if argument.startswith("-"):
            kept.append(name + equals + (_hidden(name, value) if equals else ""))
        else:
            kept.append(_hidden(flag, argument))
        flag = argument if argument.startswith("-") and not equals else ""
    return kept


def _hidden(name: str, value: str) -> str:
    return REDACTED if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value) else value


def _without_blanks(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: _without_blanks(value) for key, value in data.items() if value not in (None, [], {})}
