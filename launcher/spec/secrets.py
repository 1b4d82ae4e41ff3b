"""Keeping secrets out of the run folder.

A variable's value is kept only if it is plainly harmless. Arguments and errors are what a report is about, so
there it is the other way round: secrets are found by their names and their forms, which is a best effort.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

from launcher.spec import harmless

REDACTED = "<redacted>"
_SURE = r"secret|passw|passphrase|credential|apikey|accesskey|accountkey|token(?!s|i[sz])"
_SECRET_NAME = re.compile(
    rf"{_SURE}|private|cookie|webhook|authoriz|signature|bearer|passcode"
    r"|(?<![a-z])(pw|pat|dsn|sig|sas|jwt|pin|t?otp|psk|o?auth|(api|access) keys)(?![a-z])"
    r"|(key|pass|pwd|creds?)(?![a-z])"
)
_ORDINARY_WORD = re.compile(r"\b((mon|don|tur|hoc|hot)key|(by|com|sur|low|high|band|multi)pass|sacred)\b")
# These name a part of the data, or where a secret is kept. A comparison of runs needs them.
_HARMLESS_NAME = re.compile(
    r"(?<![a-z])((pad|eos|bos|unk|sep|cls|mask|start|end) token|pin (memory|cpus?|threads)"
    r"|(sort|label|target|input|output|feature|image|text|group|primary|metric|cache) key"
    r"|(token|key) (id|dim|size|len|length)(?<!key id))$|(file|path|dir|error|exception)$"
)
_SECRET_FORM = re.compile(
    r"""(?<=://)(?:[^/\s]+(?=@)|[^/\s:@]{0,100}:(?!\d+/)[^\s@"']{1,200}(?=@))"""
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|\Z))"
    r"""|(?<=[Bb]earer )[^\s"']{6,}|(?<=Basic )(?=\w*[a-z][A-Z0-9])[\w+/]{8,}=*"""
    r"|(?<![\w-])(sk-|[sr]k_(live|test)_|hf_(?=[a-z]*[A-Z0-9])|gh[pousr]_|github_pat_|glpat-|xox[a-z]-"
    r"|A[KS]IA|AIza|ya29\.|eyJ|pypi-Ag|dckr_pat_|hvs\.|dapi(?=[0-9a-f]{32}))[\w.-]{8,}"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+|(?<=webhook\.office\.com/)\S+"
    r"|(?<=api\.telegram\.org/bot)[^/\s]+|(?<![\w/:.-])[\w.-]{1,64}:[^\s@/]{1,200}(?=@tcp\()"
)
# After `-u`, as curl takes it: in one text, in a printed list, or as two arguments.
_LOGIN = re.compile(
    r"""(?<![\w-])((?:-[uU]|--(?:proxy-)?user|--login)(?:=| *|["'], ["'])["']?[\w.@-]*:)(?!//)([^\s"']+)"""
)
# A name, and what joins it to a value: `a=`, `a: `, `"a": `, `--a `, `'--a', `, or `SOME_NAME `.
_NAMING = re.compile(
    r"""(?<![\w.-])(?:(--?[A-Za-z][\w.-]{0,99}|[A-Z]{1,30}_[A-Z_]{1,60})(?: +(?![ =:])|["'], (?=["']))"""
    r"""|([\w.-]{1,100})\\?["']?\s*[=:]\s*)"""
)
_VALUE = re.compile(r"""\\".*?\\"|"(?:[^"\\]|\\.)*"|'[^']*'|\{.*\}|\[.*\]""", re.DOTALL)
_LITERAL = re.compile(r"""\\?["'][^\s"']{4,}["']|[^\s"'()\[\]{},;&]{6,2000}+(?![^\s"')\]},;&])""")
_FLAG, _NAME = re.compile(r"--?[A-Za-z][\w.-]*"), re.compile(r"[A-Za-z][A-Za-z_.-]{1,60}")
_DIGEST_NAME = re.compile(r"\b(commit|rev|revision|sha|hash|md|checksum|digest|id|run|version|ref|tag)\b")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|", re.IGNORECASE)
_SHORTEST_SCRUBBED, _SHORTEST_INSIDE_A_WORD, _SHORTEST_RANDOM = 4, 8, 20


class Redactor:
    """Redacts secrets, and remembers them, since a job's error may repeat one."""

    def __init__(self) -> None:
        self._hidden: set[str] = set()
        self._has_read_shell = False

    def variable(self, name: str, value: str) -> str:
        kept = self._value(name, value) if name not in ("PWD", "OLDPWD") else value
        if harmless.is_known(name) or (kept == value and harmless.is_plain(value)):
            return kept
        return self._hide(value)

    def arguments(self, arguments: Iterable[str]) -> list[str]:
        kept: list[str] = []
        before = ""
        for argument in arguments:
            kept.append(self._argument(before, argument))
            before = argument if kept[-1] == argument else ""
        return kept

    def manifest(self, part: Any) -> Any:
        """Redacts a pod's manifest: its variables, but not keys such as `secretName`, which hold names."""
        if isinstance(part, list):
            is_words = all(isinstance(each, str) for each in part)
            return self.arguments(part) if is_words else list(map(self.manifest, part))
        if not isinstance(part, dict):
            return self._text(part) if isinstance(part, str) else part
        kept = {key: self.manifest(value) for key, value in part.items()}
        if "name" in part and isinstance(part.get("value"), str | int):
            value = str(part["value"])
            if (shown := self.variable(str(part["name"]), value)) != value:
                kept["value"] = shown
        return kept

    def scrub(self, text: str) -> str:
        """Removes from an error the secrets seen before, those of the user's shell, and its own."""
        self._read_shell()
        hidden, self._hidden = self._hidden, set()  # What one error seems to hold is not held against others.
        text = self._text(_without(text, hidden), is_error=True)
        found, self._hidden = self._hidden, hidden
        return _without(text, found)

    def _argument(self, before: str, argument: str) -> str:
        is_named, is_flag = bool(_FLAG.fullmatch(before)), bool(_FLAG.fullmatch(argument))
        if is_named and (login := _LOGIN.match(f"{before} {argument}")):
            user = login[1].removeprefix(f"{before} ")
            return user + self._hide(argument.removeprefix(user))
        if argument.startswith("--"):
            # A password may begin with a dash, but a switch such as --use-auth is followed by the next flag.
            takes_any = re.search(_SURE, _words(before).replace(" ", "")) and not re.match(
                "-+(no|use)", before
            )
            if is_named and takes_any and not is_flag and "=" not in argument:
                return self._value(before, argument)
            name, equals, value = argument.partition("=")
            return name + equals + self._hide(value) if _is_random(name, value) else self._text(argument)
        if argument.startswith("-p") and _is_mixed(argument[2:]):  # as mysql takes it
            return "-p" + self._hide(argument[2:])
        if _is_random(before, argument) or (before in ("-p", "-P", "-k") and _is_mixed(argument)):
            return self._hide(argument)
        is_pair = _is_option_name(before) and not is_flag
        return self._value(before if is_named or is_pair else "", argument)

    def _value(self, name: str, value: str) -> str:
        return self._hide(value) if is_secret(name) and not _SWITCH.fullmatch(value) else self._text(value)

    def _text(self, text: str, is_error: bool = False) -> str:
        """Redacts the values of secret names at any depth, and anything that looks like a secret."""
        text = _SECRET_FORM.sub(lambda match: self._hide(match[0]), text)
        text = _LOGIN.sub(lambda match: match[1] + self._hide(match[2]), text)
        parts, at = [], 0
        while naming := _NAMING.search(text, at):
            parts.append(text[at : (at := naming.end())])
            if is_secret(naming[1] or naming[2]):
                value = _literal_at(text, naming) if is_error else _value_at(text, naming)
                parts.append(value if _SWITCH.fullmatch(value) else self._hide(value))
                at += len(value)
        return "".join([*parts, text[at:]])

    def _read_shell(self) -> None:
        """Learns the shell's secrets, which tasks inherit. Other variables stay, as errors need them."""
        if self._has_read_shell:
            return
        self._has_read_shell = True
        for name, value in os.environ.items():
            if os.path.exists(value) or (len(value) < _SHORTEST_INSIDE_A_WORD and harmless.is_plain(value)):
                continue
            if is_secret(name) or (
                not harmless.is_known(name) and (_is_mixed(value) or _is_random(name, value))
            ):
                self._hide(value)
            elif not name.startswith("BASH_FUNC_"):
                self._text(value)

    def _hide(self, secret: str) -> str:
        bare = secret.strip().strip("\\\"'")
        if len(bare) >= _SHORTEST_SCRUBBED and REDACTED not in bare and bare not in REDACTED:
            raw = bare.encode(errors="replace")
            self._hidden |= {bare, repr(bare)[1:-1], json.dumps(bare)[1:-1], shlex.quote(bare)}
            self._hidden |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
            # An error may quote just the password of `user:password`, or one line of a key.
            parts = [bare.partition(":")[2], *bare.splitlines()]
            self._hidden |= {part for part in parts if len(part) >= _SHORTEST_INSIDE_A_WORD}
        return REDACTED


def is_secret(name: str) -> bool:
    words = _ORDINARY_WORD.sub("", _words(name))
    is_named = _SECRET_NAME.search(words) or re.search(_SURE, words.replace(" key", "key"))
    return bool(is_named) and not _HARMLESS_NAME.search(words)


def could_be(recorded: Any, whole: Any) -> bool:
    """Whether `recorded` could be a redaction of `whole`, by the rules of any release."""
    if isinstance(recorded, str) and REDACTED in recorded:
        pattern = ".*".join(map(re.escape, recorded.split(REDACTED)))
        return whole is not None and bool(re.fullmatch(pattern, str(whole), re.DOTALL))
    if isinstance(recorded, list) and isinstance(whole, list):
        return len(recorded) == len(whole) and all(map(could_be, recorded, whole))
    if isinstance(recorded, dict) and isinstance(whole, dict):
        return recorded.keys() == whole.keys() and all(could_be(recorded[key], whole[key]) for key in whole)
    return bool(recorded == whole)


def _without(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) < _SHORTEST_INSIDE_A_WORD:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", REDACTED, text)
            continue
        text = text.replace(secret, REDACTED)
        cut = text.rfind(secret[:_SHORTEST_INSIDE_A_WORD])  # A long message is cut short.
        if cut >= 0 and secret.startswith(text[cut:]):
            text = text[:cut] + REDACTED
    return text


def _value_at(text: str, naming: re.Match[str]) -> str:
    rest = text[naming.end() :]
    if quoted := _VALUE.match(rest):
        return quoted[0]
    if not text[: naming.start()].strip("-+") and not naming[1]:  # The whole text is this one pair.
        return rest
    return re.split(r"[;&\n]", rest)[0]


def _literal_at(text: str, naming: re.Match[str]) -> str:
    """The literal after a secret's name, but not code or prose such as `token = tokens[0]`."""
    if not (literal := _LITERAL.match(text, naming.end())) or REDACTED in literal[0]:
        return ""
    value, words = literal[0], _words(naming[1] or naming[2])
    # Dicts, texts, graphs and functions have these too.
    if words in ("key", "token", "pass") or "signature" in words:
        return value if _is_mixed(value.strip("\"'")) or _is_random("", value.strip("\"'")) else ""
    return "" if re.fullmatch(r"[A-Za-z_.:]+|[A-Z_\d]+_[A-Z_\d]+", value) else value


def _is_option_name(word: str) -> bool:
    """Whether the word may be a name in `NAME VALUE`, as yacs takes it, and no file or plain word."""
    is_file = re.search(r"\.(?!key|pass|token)[a-z]{2,5}$", word)
    return bool(_NAME.fullmatch(word)) and not is_file and word not in ("key", "pass", "auth", "private")


def _is_mixed(value: str) -> bool:
    """Whether the value looks like a password: one word with digits and letters of both cases."""
    is_word = re.fullmatch(r"[^\s/_.=:,-]{8,}=*", value)
    return bool(is_word) and all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d"))


def _is_random(name: str, value: str) -> bool:
    """Whether the value looks like a generated key, and its name does not say that it is a hash or id."""
    if len(value) < _SHORTEST_RANDOM or not re.fullmatch(r"[A-Za-z\d+]+=*", value):
        return False
    return len(re.findall(r"\d[A-Za-z]", value)) >= 3 and not _DIGEST_NAME.search(_words(name))


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
