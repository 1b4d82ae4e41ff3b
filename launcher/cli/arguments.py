"""A run's command line to a Request."""

import difflib
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import InputError
from launcher.spec import SUFFIXES, load, overrides, parse

if TYPE_CHECKING:
    from launcher.supervisor.request import Request

# What other tools call our commands.
_SYNONYMS = dict.fromkeys(["ls", "ps", "status", "runs"], "list") | dict.fromkeys(["log", "tail"], "logs")
_SYNONYMS |= dict.fromkeys(["kill", "cancel", "down"], "stop") | {"diff": "compare", "validate": "check"}
_SYNONYMS |= {"resume": "--resume", "detach": "--detach", "help": "--help", "version": "--version"}


def refuse_mistyped(word: str, commands: Collection[str]) -> None:
    if word.replace("-", "").isalpha() and word[0] != "-" and not os.path.isfile(word):
        near = difflib.get_close_matches(word.lower(), [*commands, *_SYNONYMS], 1, 0.7)
        meant = _SYNONYMS.get(near[0], near[0]) if near else None
        hint = f"did you mean `launch {meant}`?" if meant else f"the commands are {', '.join(commands)}"
        if meant or not os.path.exists(word):
            raise InputError(f"{word} is neither a file nor a command; {hint}")


def split(args: Sequence[str], with_values: Collection[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into our options, and the spec with the job's words."""
    options: list[str] = []
    words: list[str] = []
    rest = list(args)
    while rest:
        word = rest.pop(0)
        if word == "--":
            return options, [*words, *rest]
        if word.startswith("-m"):
            return options, [*words, "-m", *filter(None, [word[2:]]), *rest]
        if word.startswith("-") and word != "-":
            last = word if word.startswith("--") else f"-{word.lstrip('-qv')}"
            options += [word, rest.pop(0)] if last in with_values and rest else [word]
            continue
        has_workers = any(
            each.startswith("--workers") or each.lstrip("-qv")[:1] == "n" for each in _flags(options)
        )
        if words or (has_workers and not word.endswith(SUFFIXES)):
            return options, [*words, word, *rest]
        words.append(word)
    return options, words


def _flags(options: Sequence[str]) -> list[str]:
    return [each for each in options if each.startswith("--workers") or (each[:1] == "-" != each[1:2])]


def request(
    words: Sequence[str],
    workers: int | None,
    settings: Sequence[str],
    no_python: bool,
    options: dict[str, Any],
) -> "Request":
    from launcher import backends
    from launcher.supervisor.request import Request

    if workers and not (words and words[0].endswith(SUFFIXES)):
        path, job = "", list(words)
        source = f"cluster: {{worker: {workers}}}\ndata_parallel: {not no_python}"
        if not any(each.partition("=")[0].strip() == "backend" for each in settings):
            source += backends.implied_keys()
        spec = parse(source.encode(), f"-n {workers}", settings)
    else:
        path, job = _spec_and_job(words)
        spec = load(Path(path), settings)
        if workers:
            settings = [*settings, overrides.count(spec, workers)]
            spec = load(Path(path), settings)
    is_module = job[:1] == ["-m"]
    if not job[is_module:]:
        raise InputError(f"the job is missing: launch {path or '-n N'} JOB.py, or -m MODULE in its place")
    if is_module and no_python:
        raise InputError("-m runs Python; leave --no-python out")
    name, *arguments = job[is_module:]
    if no_python and "/" not in name and os.path.isfile(name) and not shutil.which(name):
        name = f"./{name}"
    keys = [each.partition("=")[0] for each in settings]
    kind: Any = "module" if is_module else "command" if no_python else "script"
    return Request(spec, name, arguments, kind, path, keys, **options)


def _spec_and_job(words: Sequence[str]) -> tuple[str, list[str]]:
    if not words:
        raise InputError("the spec and the job are missing: launch SPEC JOB.py")
    if words[0] == "-m":
        raise InputError(f"the spec comes first: launch SPEC {' '.join(words[:2])}, or -n 2 in its place")
    if words[1:] and words[1].endswith(SUFFIXES) and not words[0].endswith(SUFFIXES):
        raise InputError(f"the two arguments are swapped; the spec comes first: launch {words[1]} {words[0]}")
    return words[0], list(words[1:])
