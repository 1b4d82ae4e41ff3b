"""A YAML tree to a Spec, guided by the model's types, with a line number for every mistake."""

import contextlib
import getpass
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect as types

from launcher.errors import InputError
from launcher.spec import forms, mistakes, overrides, pods
from launcher.spec.address import LOCALHOST, Address
from launcher.spec.document import MAX_BYTES, Document, is_null
from launcher.spec.model import JOB_NAME, MAX_TASKS, TF_CONFIG_KEYS, TRAINING_JOBS, Host, Job, Spec
from launcher.text import shorten, suggestion

_NUMBER = re.compile(r"[-+]?[0-9]{1,20}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_TEXT = 100_000  # Linux refuses an argument or a variable of 128 KiB.


def load(path: Path, settings: Sequence[str] = ()) -> Spec:
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a Python file, and the spec comes first: launch SPEC.yaml {path}. "
            f"For Keras on two workers, no spec is needed: launch -n 2 {path}"
        )
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1), str(path), settings)
    except OSError as error:
        raise InputError(f"{path}: cannot read the spec: {error.strerror}. Check the path.") from None


def parse(source: bytes, name: str = "spec", settings: Sequence[str] = ()) -> Spec:
    """`settings` are `KEY=VALUE`, as after `--set`."""
    try:
        document = Document(source, name)
        for setting in settings:
            overrides.apply(document, setting)
        return _Reader(document).spec()
    except InputError:
        if len(source) <= MAX_BYTES and (what := mistakes.other_kind_of_file(source)):
            raise InputError(f"{name}:1: {what}") from None
        raise


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._fail = document.fail
        self._nodes: dict[str, yaml.Node] = {}
        self._users: dict[str, tuple[str, str]] = {}  # by machine, with the key that names each

    def spec(self) -> Spec:
        spec: Spec = self._value(self._document.root, types.type_info(Spec), "")
        if not spec.cluster:
            self._refuse("cluster", "there are no tasks; add a job, such as `local: 4`")
        if "backend" not in self._nodes and any(a.machine != LOCALHOST for _, _, a in self._tasks(spec)):
            spec = msgspec.structs.replace(spec, backend="ssh")
        if spec.backend == "kubernetes":
            self._check_kubernetes(spec)
        self._check_tasks(spec)
        self._check_jobs(spec)
        if spec.data_parallel:
            self._check_workers(spec)
        hosts = {self._address(f"hosts.{name}", name).machine: host for name, host in spec.hosts.items()}
        self._check_hosts(spec)
        self._check_what_travels(spec)
        spec = msgspec.structs.replace(spec, clients=tuple(map(self._client, enumerate(spec.clients))))
        for machine, (user, key) in self._users.items():
            host = hosts.get(machine, Host())
            if host.user not in (None, user):
                self._refuse(key, f"`hosts` has the user {shorten(host.user or '')} there; keep one of them")
            if machine != LOCALHOST:
                hosts[machine] = msgspec.structs.replace(host, user=user)
            elif user != getpass.getuser():
                self._refuse(key, "tasks on this machine run as you; leave the user's name out")
            if machine != LOCALHOST and spec.backend != "ssh":
                self._refuse(key, "only `backend: ssh` logs in as a user; leave the name out")
        return msgspec.structs.replace(spec, hosts=hosts)

    def _refuse(self, key: str, message: str) -> None:
        self._fail(self._nodes[key], key, message)

    def _value(self, node: yaml.Node, kind: types.Type, key: str) -> Any:
        self._nodes[key] = node
        match kind:
            case types.Metadata():
                return self._value(node, kind.type, key)
            case types.UnionType():
                return self._value(node, kind.types[0], key)
            case types.StructType():
                return self._job(node, kind, key) if kind.cls is Job else self._section(node, kind, key)
            case types.DictType(value_type=types.AnyType()):
                return pods.read(self._document, node, key)
            case types.DictType():
                return self._mapping(node, kind, key)
            case types.VarTupleType():
                if not isinstance(node, yaml.SequenceNode):
                    example = "--first, --second=2" if key.endswith("args") else "first, second"
                    example = {"send": "data/, vocab.txt", "pass_env": "WANDB_MODE"}.get(key, example)
                    self._fail(node, key, f"expected a list, such as [{example}]")
                return tuple(self._text(item, f"{key}[{index}]") for index, item in enumerate(node.value))
        return self._scalar(node, kind, key)

    def _text(self, node: yaml.Node, key: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            self._fail(node, key, "expected one value; if this is meant as text, put it in quotes")
        if not node.tag.startswith("tag:yaml.org"):
            self._fail(node, key, "a leading ! makes a YAML tag; put the value in quotes")
        if "\0" in node.value or len(node.value.encode(errors="surrogateescape")) > _MAX_TEXT:
            self._fail(node, key, f"a value may have at most {_MAX_TEXT:,} bytes, and no NUL character")
        return str(node.value)

    def _scalar(self, node: yaml.Node, kind: types.Type, key: str) -> Any:
        text = self._text(node, key)
        word = text.strip().lower()
        number = float(word) if _NUMBER.fullmatch(word) else float("nan")
        match kind:
            case types.LiteralType():
                if word in kind.values:
                    return word
                expected = f"a choice here; {suggestion(word, map(str, kind.values))}"
            case types.BoolType():
                if word in _BOOLEANS:
                    return _BOOLEANS[word]
                expected = "true or false"
            case types.IntType(ge=forms.LEAST_BYTES, le=int(most)):
                if forms.LEAST_BYTES <= (number := forms.size(word) or number) <= most:
                    return round(number)
                expected = "a size of 1MB or more, with its unit, such as 512MB or 4GB"
            case types.IntType(ge=int(least), le=int(most)):
                if number.is_integer() and least <= number <= most:
                    return int(number)
                expected = f"a whole number from {least} to {most:,}"
            case types.FloatType(le=longest) if longest:
                number = number if (in_units := forms.seconds(word)) is None else in_units
                if 0 < number <= longest or number == kind.ge:
                    return number
                floor = "from 0" if kind.ge == 0 else "above 0"
                expected = f"a time such as 90, 30s or 5m, {floor} and up to {longest:,.0f} seconds"
            case _:
                return text
        self._fail(node, key, f"'{shorten(text)}' is not {expected}")

    def _mapping(self, node: yaml.Node, kind: types.DictType, key: str) -> dict[str, Any]:
        values = {}
        example = "local: 4" if key == "cluster" else "NAME: value"
        entries = self._document.entries(node, key, example)
        for name, (name_node, value) in entries.items():
            if key == "cluster" and not re.fullmatch(JOB_NAME, name):
                self._fail(name_node, key, mistakes.bad_job_name(name))
            if key == "cluster" and (mistake := mistakes.misindented(name, value, list(entries))):
                self._fail(name_node, key, mistake)
            if isinstance(kind.value_type, types.StrType) and not re.fullmatch(r"[^=\0\s:]+", name):
                self._fail(name_node, key, f"'{shorten(name)}' cannot name a variable; write `NAME: value`")
            values[name] = self._value(value, kind.value_type, f"{key}.{name}")
        return values

    def _section(self, node: yaml.Node, kind: types.StructType, key: str) -> Any:
        fields = {field.name: field for field in kind.fields}
        values = {}
        example = "name: value" if key else "cluster: {local: 4}"
        for name, (name_node, value) in self._document.entries(node, key, example).items():
            path = f"{key}.{name}" if key else name
            if name not in fields:
                holds_anchor = name.startswith("x-") or self._document.is_aliased(value)
                # A TF_CONFIG's `environment` is one word, such as `cloud`.
                has_variables = name == "environment" and _holds_variables(value) and not holds_anchor
                if key or has_variables or not (holds_anchor or name in TF_CONFIG_KEYS):
                    self._fail(name_node, key, mistakes.unknown_key(name, value, kind.cls))
            elif name == "tasks":
                values[name] = self._task_list(value, key)
            elif fields[name].required or not is_null(value):
                values[name] = self._value(value, fields[name].type, path)
        for name, field in fields.items():
            if field.required and name not in values:
                example = "tasks: 2" if key else example
                self._fail(node, key, f"the key '{name}' is missing; add it, such as `{example}`")
        return kind.cls(**values)

    def _job(self, node: yaml.Node, kind: types.StructType, key: str) -> Job:
        if isinstance(node, yaml.MappingNode) and not all(
            map(str.isdecimal, self._document.entries(node, key))
        ):
            job: Job = self._section(node, kind, key)
            return job
        return Job(self._task_list(node, key))

    def _task_list(self, node: yaml.Node, key: str) -> int | tuple[str, ...]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if isinstance(node, yaml.MappingNode):  # ClusterSpec's other form: {0: address, 1: address}
            entries = self._document.entries(node, key)
            if set(entries) != set(map(str, range(len(entries)))):
                self._fail(node, key, "number the tasks from 0 with no gaps, or write a list of addresses")
            items = [entries[str(index)][1] for index in range(len(entries))]
        if not items or is_null(node) or node.value == "0":
            self._fail(node, key, "a job needs at least 1 task; give a count or a list of addresses")
        if isinstance(node, yaml.ScalarNode) and _NUMBER.fullmatch(node.value.strip()):
            return int(self._scalar(node, types.IntType(ge=1, le=MAX_TASKS), key))
        addresses: list[str] = []
        for item in items:
            path = f"{key}[{len(addresses)}]"
            if isinstance(item, yaml.MappingNode) and item.value:
                host, port = (self._text(part, path) for part in item.value[0])
                self._fail(item, path, f"remove the space after the colon: {host}:{port or 'PORT'}")
            try:
                user, text = forms.split_user(self._text(item, path))
                texts = forms.expand(text, MAX_TASKS - len(addresses))
            except ValueError as error:
                self._fail(item, path, str(error))
            for text in texts:
                self._nodes[path := f"{key}[{len(addresses)}]"] = item
                addresses.append(str(address := self._address(path, text)))
                if user and (first := self._users.setdefault(address.machine, (user, path)))[0] != user:
                    self._refuse(path, f"a host has one user, and {first[1]} names {shorten(first[0])}")
        return tuple(addresses)

    def _address(self, key: str, text: str) -> Address:
        try:
            return Address.parse(text)
        except ValueError as error:
            self._fail(self._nodes[key], key, f"'{shorten(text)}': {error}")

    def _client(self, numbered: tuple[int, str]) -> str:
        key, text = f"clients[{numbered[0]}]", numbered[1].strip()
        self._nodes[key] = self._nodes["clients"].value[numbered[0]]
        with contextlib.suppress(ValueError):
            ipaddress.ip_network(text, strict=False)
            return text
        if "/" in text or "*" in text:
            self._refuse(key, f"'{shorten(text)}' is no network; write one such as 10.0.3.0/24")
        if (address := self._address(key, text)).port:
            self._refuse(key, "leave the port out; a client may call from any")
        return address.host

    def _tasks(self, spec: Spec) -> list[tuple[str, bool, Address]]:
        """Each task's key, whether it comes from a count, and its address."""
        tasks = []
        for name, job in spec.cluster.items():
            counted = isinstance(job.tasks, int)
            for index, address in enumerate(job.addresses):
                tasks.append((f"cluster.{name}" + ("" if counted else f"[{index}]"), counted, address))
            if len(tasks) > MAX_TASKS:
                self._refuse(f"cluster.{name}", f"a cluster may have at most {MAX_TASKS:,} tasks")
        return tasks

    def _check_tasks(self, spec: Spec) -> None:
        seen: dict[tuple[str, int], str] = {}
        for key, counted, address in self._tasks(spec):
            if address.port and (first := seen.setdefault((address.machine, address.port), key)) != key:
                self._refuse(key, f"duplicate address {address}, also used by {first}; change one port")
            if spec.backend == "local" and address.machine != LOCALHOST:
                self._refuse(key, f"{address.host} is not this machine; use `backend: ssh`, or localhost")
            if spec.backend == "attach" and (counted or not address.port):
                self._refuse(key, "`backend: attach` needs each task's host and port, such as [node1:2222]")

    def _check_jobs(self, spec: Spec) -> None:
        for name, job in spec.cluster.items():
            is_script = spec.runs_script(name)
            if job.wait and not is_script:
                self._refuse(f"cluster.{name}.wait", "a server never exits; remove this or add `run: script`")
            if job.args and not is_script:
                self._refuse(f"cluster.{name}.args", "a server takes none; remove them or add `run: script`")
            if (job.min_tasks or 0) > (count := len(job.addresses)):
                self._refuse(
                    f"cluster.{name}.min_tasks", f"the job has only {count}; lower this, or add tasks"
                )
            if job.replace and spec.attaches and not is_script:
                self._refuse(f"cluster.{name}.replace", "attached servers are not ours to start; remove this")
            if spec.backend == "attach" and is_script and any(a.machine != LOCALHOST for a in job.addresses):
                self._refuse(
                    f"cluster.{name}", "attach starts scripts only on this machine; add `run: server`"
                )
        scripts = [name for name in spec.cluster if spec.runs_script(name)]
        if scripts and all(spec.cluster[name].wait is False for name in scripts):
            self._refuse(f"cluster.{scripts[0]}.wait", "the run must wait for some script; remove this")

    def _check_workers(self, spec: Spec) -> None:
        for name, job in spec.cluster.items():
            key = f"cluster.{name}"
            if name not in (*TRAINING_JOBS, "evaluator"):
                self._refuse(
                    key, "`data_parallel` trains on `worker` and `chief` alone; rename or remove this job"
                )
            if not spec.runs_script(name):
                self._refuse(key, "with `data_parallel`, no worker is a server; remove `run: server`")
            if name == "chief" and len(job.addresses) > 1:
                self._refuse(key, "there can be one chief; put the other tasks under `worker`")
        if not set(spec.cluster) & set(TRAINING_JOBS):
            self._refuse("data_parallel", "there is nobody to train; add a job such as `worker: 2`")

    def _check_hosts(self, spec: Spec) -> None:
        machines = {address.machine for _, _, address in self._tasks(spec)} | {LOCALHOST}
        for name, host in spec.hosts.items():
            if spec.backend != "slurm" and Address.parse(name).machine not in machines:
                self._refuse(f"hosts.{name}", f"no task runs there; {suggestion(name, sorted(machines))}")
            if host.address is not None and self._address(f"hosts.{name}.address", host.address).port:
                self._refuse(f"hosts.{name}.address", "leave the port out; ports go under `cluster`")
            if host.user is not None and not re.fullmatch(forms.USER, host.user):
                self._refuse(f"hosts.{name}.user", "this cannot be a user's name")
        for name in ("slurm", "kubernetes"):
            if name in self._nodes and "backend" not in self._nodes:
                self._refuse(name, f"these settings need `backend: {name}`; add that line")

    def _check_what_travels(self, spec: Spec) -> None:
        for at, name in enumerate(spec.pass_env):
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
                # What follows a name may be a secret, so it is not repeated.
                cure = (
                    "a value goes under `env`" if "=" in name else "write names alone: [WANDB_MODE, HF_TOKEN]"
                )
                self._fail(
                    self._nodes["pass_env"].value[at],
                    f"pass_env[{at}]",
                    f"this is no variable's name; {cure}",
                )
        for at, path in enumerate(spec.send):
            if not path.strip():
                self._fail(
                    self._nodes["send"].value[at], f"send[{at}]", "this is empty; name a file or a folder"
                )

    def _check_kubernetes(self, spec: Spec) -> None:
        if not spec.kubernetes.image:
            self._refuse("backend", "pods need an image; add `kubernetes: {image: NAME}`")
        for key, form in pods.NAMES.items():
            if (name := getattr(spec.kubernetes, key)) is not None and not re.fullmatch(form, name):
                self._refuse(f"kubernetes.{key}", f"'{shorten(name)}' cannot be the name of one")
        for name, job in spec.cluster.items():
            if not isinstance(job.tasks, int):
                self._refuse(
                    f"cluster.{name}",
                    f"Kubernetes gives pods their addresses; write a count: {len(job.tasks)}",
                )
        if spec.hosts:
            self._refuse("hosts", "pods are all alike; use `python`, `workdir` and `kubernetes.pod`")
        if spec.pin:
            self._refuse("pin", "a pod cannot know which cores are free; remove this, and give `threads`")


def _holds_variables(node: yaml.Node) -> bool:
    return bool(node.value) and (not isinstance(node, yaml.ScalarNode) or "=" in node.value)
