"""Words for the mistakes that people make in a spec, and for files that are no spec at all."""

import re

import yaml

from launcher.spec.model import SCRIPT_JOBS, Job, Spec
from launcher.text import shorten, suggestion

SPEC_KEYS, JOB_KEYS = Spec.__struct_fields__, Job.__struct_fields__
_HOST_LINE = r"[\w@.\[\],-]+(:\d+)?([ \t]+(\w+=\S+|\d+))*"


def other_kind_of_file(source: bytes) -> str | None:
    text = source.decode("utf-8-sig", errors="replace").replace("\r", "")
    kind = re.search(r"""^\s*"?kind"?: *["']?(\w+)""", text, re.MULTILINE)
    if kind and "apiVersion" in text:
        return (
            f"this is a Kubernetes {shorten(kind[1])}, not a spec. "
            "Write its replicas as jobs, such as `cluster: {chief: 1, worker: 2}`"
        )
    lines = [line for each in text.splitlines() if (line := each.partition("#")[0].strip())]
    if lines and all(re.fullmatch(_HOST_LINE, line) and line[0].isalnum() for line in lines):
        hosts = ", ".join(shorten(line.split()[0]) for line in lines[:4]) + ", …" * (len(lines) > 4)
        return f"this looks like a host file, not a spec. Write `cluster: {{worker: [{hosts}]}}`"
    return None


def bad_job_name(name: str) -> str:
    if re.fullmatch(r"\w+:\S+", name):
        return f"put a space after the colon: {shorten(name.replace(':', ': ', 1))}"
    return f"'{shorten(name)}' cannot name a job; start with a letter, then use letters, digits and _"


def misindented(name: str, value: yaml.Node, siblings: list[str]) -> str | None:
    """The message for a key of the spec among the jobs. A job of that name must use the long form."""
    is_alone = all(each in (*SPEC_KEYS, *JOB_KEYS) for each in siblings)
    is_long = isinstance(value, yaml.MappingNode) and any(key.value == "tasks" for key, _ in value.value)
    is_list_of_hosts = name in ("hosts", "tasks") and not isinstance(value, yaml.MappingNode)
    if is_alone or is_long or is_list_of_hosts or name not in (*SPEC_KEYS, *JOB_KEYS):
        return None
    if name in SPEC_KEYS:
        fix = "remove its indentation, so that it lines up with `cluster:`"
    else:
        fix = f"indent it under a job, as in `worker: {{tasks: 2, {name}: …}}`"
    return f"'{name}' is indented like a job; {fix}. For a job of that name, write `{name}: {{tasks: …}}`"


def unknown_key(name: str, value: yaml.Node, section: type) -> str:
    hint = suggestion(name, section.__struct_fields__)  # type: ignore[attr-defined]
    if section is Spec and name in (*SCRIPT_JOBS, "local"):
        hint = "a job goes under `cluster:`, indented"
    elif name == "environment":
        hint = "variables go under `env`"
    elif section is Spec and name in JOB_KEYS:
        hint = f"it belongs to a job: indent it, as in `worker: {{tasks: 2, {name}: …}}`"
    elif section is Job and name in SPEC_KEYS:
        hint = "remove its indentation, so that it lines up with `cluster:`"
    elif section is Job and not hint.startswith("did") and re.fullmatch(r"[0-9]{4,5}", str(value.value)):
        hint = f"for an address, write a list with no space after the colon: [{name}:{value.value}]"
    return f"unknown key '{shorten(name)}'; {hint}"
