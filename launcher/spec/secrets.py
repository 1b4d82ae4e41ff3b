"""Keeping secrets out of the run folder, by their names and their forms. It is a best effort."""

import re
from collections.abc import Iterable
from typing import Any

REDACTED = "<redacted>"
_SURE = r"secret|passw|passphrase|credential|apikey|accesskey|accountkey|token(?!s|i[sz])"
_SECRET_NAME = re.compile(
    rf"{_SURE}|private|cookie|webhook|authoriz|signature"
    r"|(?<![a-z])(key|pass|pwd|pw|auth|pat|dsn|sig|sas)(?![a-z])"
)
# These name a part of the data, or where a secret is kept. A comparison of runs needs them.
_HARMLESS_NAME = re.compile(
    r"(?<![a-z])((pad|eos|bos|unk|sep|cls|mask|start|end) token"
    r"|(sort|label|target|input|output|feature|image|text|group|primary|metric|cache) key"
    r"|(token|key) (id|dim|size|len|length)(?<!key id))$|(file|path|dir)$"
)
_SECRET_FORM = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)|(?<=Bearer )\S+"
    r"|(?<![\w-])(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ)[\w.-]{8,}"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
)
# A name, and what joins it to a value: `a=`, `a: `, `"a": `, or `--a `.
_NAMING = re.compile(r"""(?<![\w.-])(?:(--?[A-Za-z][\w.-]{0,99}) +|([\w.-]{1,100})\\?["']?\s*[=:]\s*)""")
_VALUE = re.compile(r"""\\".*?\\"|"(?:[^"\\]|\\.)*"|'[^']*'|\{.*\}|\[.*\]""", re.DOTALL)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|", re.IGNORECASE)
_SHORTEST_SCRUBBED = 6


class Redactor:
    """Remembers what it has hidden, since a job's error may repeat it."""

    def __init__(self) -> None:
        self._hidden: set[str] = set()

    def value(self, name: str, value: str) -> str:
        return self._hide(value) if _is_secret(name) and not _SWITCH.fullmatch(value) else self.text(value)

    def arguments(self, arguments: Iterable[str]) -> list[str]:
        kept, flag = [], ""
        for argument in arguments:
            is_flag = bool(re.fullmatch(r"--?[A-Za-z][\w.-]*", argument))
            # A password may begin with a dash, but a switch such as --use-auth is followed by the next flag.
            takes_any = re.search(_SURE, _words(flag).replace(" ", "")) and not re.match("-+(no|use)", flag)
            is_value = not argument.startswith("--") or (takes_any and not is_flag and "=" not in argument)
            kept.append(self.value(flag, argument) if is_value else self.text(argument))
            flag = argument if is_flag and kept[-1] == argument else ""
        return kept

    def text(self, text: str) -> str:
        """With the values of its secret names hidden, at any depth, and anything that looks like a secret."""
        text = _SECRET_FORM.sub(lambda match: self._hide(match[0]), text)
        parts, at = [], 0
        while naming := _NAMING.search(text, at):
            parts.append(text[at : (at := naming.end())])
            if _is_secret(naming[1] or naming[2]) and (value := _value_at(text, naming)):
                parts.append(value if _SWITCH.fullmatch(value) else self._hide(value))
                at += len(value)
        return "".join([*parts, text[at:]])

    def manifest(self, part: Any) -> Any:
        """Its keys only name secrets, as `secretName` does. A variable is a `name` and a `value`."""
        if isinstance(part, list):
            return list(map(self.manifest, part))
        if not isinstance(part, dict):
            return self.text(part) if isinstance(part, str) else part
        kept = {key: self.manifest(value) for key, value in part.items()}
        if isinstance(part.get("value"), str):
            kept["value"] = self.value(str(part.get("name", "")), part["value"])
        return kept

    def scrub(self, text: str) -> str:
        for secret in sorted(self._hidden, key=len, reverse=True):
            text = text.replace(secret, REDACTED)
        return text

    def _hide(self, secret: str) -> str:
        if len(bare := secret.strip("\\\"'")) >= _SHORTEST_SCRUBBED and REDACTED not in bare:
            self._hidden.add(bare)
        return REDACTED


def _value_at(text: str, naming: re.Match[str]) -> str:
    rest = text[naming.end() :]
    if quoted := _VALUE.match(rest):
        return quoted[0]
    if not text[: naming.start()].strip("-+") and not naming[1]:  # The whole text is this one pair.
        return rest
    return re.split(r"[;&\n]", rest)[0]


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _is_secret(name: str) -> bool:
    words = _words(name)
    is_named = _SECRET_NAME.search(words) or re.search(_SURE, words.replace(" key", "key"))
    return bool(is_named) and not _HARMLESS_NAME.search(words)
