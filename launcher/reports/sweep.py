"""Any number of runs in one table: what differs between them, beside how they ended."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from launcher.errors import InputError
from launcher.records.events import (
    AttemptBegan,
    RunBegan,
    RunEnded,
    Shrunk,
    Started,
    StartedOver,
    Steps,
    Usage,
)
from launcher.reports import listing
from launcher.run_folder import RunFolder
from launcher.spec import Address, Spec, load, parse, resolved
from launcher.spec.secrets import REDACTED, Redactor
from launcher.text import columns, duration, number, printable, shorten
from launcher.timing.ledger import Ledger

# The table needs no traces, which are large.
EVENTS = RunBegan, AttemptBegan, Shrunk, StartedOver, Started, Usage, Steps, RunEnded
_MOST_METRICS, _MOST_STEPS = 8, 2
_FLAG = re.compile(r"--?[A-Za-z]")


def describe(folders: Sequence[RunFolder], ledgers: Sequence[Ledger]) -> str:
    specs = list(map(_spec, folders, ledgers))
    settings = list(map(_settings, specs, ledgers, _labels(specs, ledgers)))
    metrics = [{row.name: number(row.last) for row in ledger.metrics.rows()} for ledger in ledgers]
    steps = list(map(_step_times, ledgers))
    varied = [key for key in _keys(settings) if len({each.get(key) for each in settings}) > 1]
    names = sorted(_keys(metrics), key=lambda name: name.endswith(")"))  # The lead's come first.
    groups = [(varied, settings), (names[:_MOST_METRICS], metrics), (_keys(steps), steps)]
    rows = [["run", "status", "took", *(shorten(key, 40) for keys, _ in groups for key in keys)]]
    for at, (folder, ledger) in enumerate(zip(folders, ledgers, strict=True)):
        cells = [shorten(values[at].get(key, "-"), 40) for keys, values in groups for key in keys]
        rows.append([str(folder.path), listing.status(folder), duration(ledger.wall_s * 1000), *cells])
    table = columns([[printable(cell).replace("\n", " ") for cell in row] for row in rows])
    left_out = f"\n{len(names) - _MOST_METRICS} more metrics are in each run's report."
    return f"{table}{left_out * (len(names) > _MOST_METRICS)}\n"


def named_arguments(words: Sequence[str]) -> dict[str, str]:
    """A job's arguments: `--lr 1`, `--lr=1` and `lr=1` by name, and the rest by position."""
    found: dict[str, list[str]] = {}
    flag, place = "", 0
    for word in words:
        name, equals, value = word.partition("=")
        if _FLAG.match(word) or (equals and not (flag and not found[flag])):
            found.setdefault(name, []).extend([value] * bool(equals))
            flag = "" if equals else name
        else:
            place += not flag
            found.setdefault(flag or f"argument {place}", []).append(word)
    return {name: " ".join(values) if values else "yes" for name, values in found.items()}


def _keys(tables: Sequence[dict[str, str]]) -> list[str]:
    return list({key: None for table in tables for key in table})


def _labels(specs: Sequence[Spec | None], ledgers: Sequence[Ledger]) -> list[dict[str, str]]:
    """For each run, `<redacted 1>` and so on for the redacted values that are known to differ among runs."""
    prints = [
        resolved.redacted_fingerprints(spec) | (ledger.run.fingerprints if ledger.run else {})
        for spec, ledger in zip(specs, ledgers, strict=True)
    ]
    labels: list[dict[str, str]] = [{} for _ in prints]
    numbers: dict[tuple[str, str], int] = {}
    for key in _keys(prints):
        kind = "" if key.isdigit() else key  # An argument may be at another place in each run.
        found = [
            value
            for each in prints
            for name, value in each.items()
            if name == key or (not kind and name.isdigit())
        ]
        if len({value.partition(":")[0] for value in found}) > 1 or len(set(found)) < 2:
            continue
        for label, each in zip(labels, prints, strict=True):
            if key in each:
                count = sum(other == kind for other, _ in numbers)
                label[key] = f"<redacted {numbers.setdefault((kind, each[key]), count + 1)}>"
    return labels


def _settings(spec: Spec | None, ledger: Ledger, labels: dict[str, str]) -> dict[str, str]:
    def labelled(key: str, text: str) -> str:
        return text.replace(REDACTED, labels.get(key, REDACTED))

    words = ledger.run.command if ledger.run else [""]
    length = 1 + (words[0] == "-m")
    arguments = [labelled(str(at), word) for at, word in enumerate(words[length:])]
    found = {"job": " ".join(words[:length]), **named_arguments(arguments)}
    if spec:
        for key, value in resolved.flattened(resolved.to_data(spec, Redactor())).items():
            is_tasks = key.startswith("cluster.") and key.count(".") == 2 and key.endswith(".tasks")
            found[key.removesuffix(".tasks") if is_tasks else key] = (
                _tasks(value) if is_tasks else labelled(key, _text(value))
            )
    return found


def _spec(folder: RunFolder, ledger: Ledger) -> Spec | None:
    """A run's spec. Runs of the first release have it only in spec.yaml, with its ports filled in."""
    with contextlib.suppress(InputError):
        return (
            parse(ledger.run.spec.encode())
            if ledger.run and ledger.run.spec
            else load(folder.path / "spec.yaml")
        )
    return None


def _tasks(tasks: int | list[str]) -> str:
    if isinstance(tasks, int):
        return str(tasks)
    addresses = list(map(Address.parse, tasks))
    is_local = all(each.is_loopback for each in addresses)
    return str(len(tasks)) if is_local else ",".join(each.host for each in addresses)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _step_times(ledger: Ledger) -> dict[str, str]:
    repeated = [row for row in ledger.steps.rows() if row.p50_ms][:_MOST_STEPS]
    return {f"{row.name} p50": duration(row.p50_ms or 0) for row in repeated}
