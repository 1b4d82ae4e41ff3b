"""Bytes to a YAML tree that keeps line numbers and the text of each value as it was typed."""

import re
from collections import Counter
from typing import NoReturn

import yaml

from launcher.errors import InputError
from launcher.spec.forms import RANGE

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000
MAX_EXPANDED_BYTES = 10 * MAX_BYTES
_BARE_IPV6 = re.compile(rb"""(?<=[\s\[,])(\[[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*\](?::\d+)?)""")
_BARE_RANGE = re.compile(rf"(?<=[\s\[,])([\w@.-]+(?:{RANGE}[\w.-]*)+(?::\d+)?)(?=\s*[,\]}}])".encode())
# How YAML is written for a byte that is not UTF-8. libyaml refuses it, and PyYAML's own parser reads it.
_ESCAPED_BYTE = re.compile(rb"\\u[Dd][Cc][89A-Fa-f]")
_OTHER_ESCAPE = re.compile(rb"\\(u|U0000)[Dd](?![0-7]|[Cc][89A-Fa-f])|\\U(?!000|0010)")
_SPACED_PORT = re.compile(r"([\w.-]+): +(\d+)")

Entries = dict[str, tuple[yaml.Node, yaml.Node]]


class Document:
    def __init__(
        self, source: bytes, name: str, what: str = "spec", example: str = "cluster: {local: 4}"
    ) -> None:
        self.name, self._what = name, what
        self._uses: Counter[int] = Counter()
        self._labels: dict[yaml.Node, str] = {}  # for the nodes that are not from the file
        self._weights: dict[int, tuple[int, int]] = {}
        if len(source) > MAX_BYTES:
            raise InputError(f"{name}: a {what} may have at most 1 MB. Is this the right file?")
        root = self._compose(source)
        if root is None:
            raise InputError(f"{name}:1: the {what} is empty. The smallest one is `{example}`.")
        self.root = root
        self._weigh(root, 0)

    def fail(self, node: yaml.Node, key: str, message: str) -> NoReturn:
        if label := self._labels.get(node):
            raise InputError(f"{label}: {'' if not key or label.endswith(key) else key + ': '}{message}")
        raise InputError(f"{self.name}:{node.start_mark.line + 1}: {key + ': ' if key else ''}{message}")

    def label(self, node: yaml.Node, label: str) -> yaml.Node:
        """Has mistakes in this node reported under the label, in place of a line number."""
        self._labels[node] = label
        if node.start_mark and not isinstance(node, yaml.ScalarNode):
            for child in _children(node):
                self.label(child, label)
        return node

    def is_aliased(self, node: yaml.Node) -> bool:
        return self._uses[id(node)] > 1

    def entries(self, node: yaml.Node, key: str, example: str = "name: value") -> Entries:
        """A mapping's key and value nodes by name, with `<<` merged in."""
        if is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            self.fail(node, key, f"expected keys and values, with a space after the colon: `{example}`")
        own: Entries = {}
        merged: Entries = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                self.fail(name, key, "a key must be a plain name")
            if name.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.entries(source, key) | merged
            elif name.value in own:
                line = own[name.value][0].start_mark.line + 1
                self.fail(name, key, f"duplicate key '{name.value}', also on line {line}; keep one of them")
            else:
                own[name.value] = name, value
        return merged | own

    def _compose(self, source: bytes) -> yaml.Node | None:
        has_bytes = _ESCAPED_BYTE.search(source) and not _OTHER_ESCAPE.search(source)
        loader = yaml.SafeLoader if has_bytes else yaml.CSafeLoader
        try:
            depth = 0
            for count, event in enumerate(yaml.parse(source, loader)):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_DEPTH or count > MAX_VALUES:
                    line = event.start_mark.line + 1 if event.start_mark else 1
                    raise InputError(
                        f"{self.name}:{line}: a {self._what} may nest {MAX_DEPTH} deep "
                        f"and hold {MAX_VALUES:,} values"
                    )
            root: yaml.Node | None = yaml.compose(source, loader)
            return root
        except yaml.MarkedYAMLError as error:
            # To YAML an unquoted [::1]:2222 or [node[1-4]] is a broken list, but they can only be addresses.
            for bare in (_BARE_IPV6, _BARE_RANGE):
                if (quoted := bare.sub(rb'"\1"', source)) != source:
                    return self._compose(quoted)
            raise InputError(f"{self.name}:{_explain(error, source)}") from None
        except yaml.reader.ReaderError as error:
            line = source.count(b"\n", 0, error.position) + 1
            raise InputError(f"{self.name}:{line}: this is not UTF-8 text; save it as UTF-8") from None

    def _weigh(self, node: yaml.Node, depth: int) -> tuple[int, int]:
        """Values and characters with aliases expanded, counted without expanding them."""
        self._uses[id(node)] += 1
        if depth > MAX_DEPTH:
            self.fail(node, "", f"an alias contains itself, or aliases nest over {MAX_DEPTH} deep")
        if id(node) not in self._weights:
            values, characters = 1, 0
            if isinstance(node, yaml.ScalarNode):
                characters = len(node.value)
            else:
                for child in _children(node):
                    more_values, more_characters = self._weigh(child, depth + 1)
                    values, characters = values + more_values, characters + more_characters
            if values > MAX_VALUES or characters > MAX_EXPANDED_BYTES:
                self.fail(node, "", f"aliases expand to over {MAX_VALUES:,} values or 10 MB; use fewer")
            self._weights[id(node)] = values, characters
        return self._weights[id(node)]


def typed_value(text: str, label: str) -> yaml.Node:
    """YAML from a command line. Its bytes that are not UTF-8 pass the parser as private-use characters."""
    stand_ins = {code: code + 0x100000 for code in range(0xDC80, 0xDD00) if chr(code) in text}
    root = Document(text.translate(stand_ins).encode(), label).root
    back, waiting = {stand_in: code for code, stand_in in stand_ins.items()}, [root]
    while waiting:
        if isinstance(node := waiting.pop(), yaml.ScalarNode):
            node.value = node.value.translate(back)
        else:
            waiting += _children(node)
    return root


def is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _children(node: yaml.Node) -> list[yaml.Node]:
    is_mapping = isinstance(node, yaml.MappingNode)
    return [part for pair in node.value for part in pair] if is_mapping else list(node.value)


def _explain(error: yaml.MarkedYAMLError, source: bytes) -> str:
    lines = source.decode(errors="replace").splitlines() or [""]
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    line, problem, context = lines[number - 1], error.problem or "", error.context or ""
    if re.match(r"[ -]*\t", line):
        return f"{number}: YAML does not allow tabs here; indent with spaces"
    # YAML often stumbles a line or two after these.
    for earlier in range(number, 0, -1):
        if re.search(r"^\s*\xa0|[:-]\xa0", lines[earlier - 1]):
            return f"{earlier}: this line has a no-break space; replace it with a plain one"
        if foreign := re.match(r"\s*(```|//|/\*)", lines[earlier - 1]):
            return f"{earlier}: {foreign[1]} is not YAML; remove this line, or begin it with #"
    if "mapping values" in problem and line.count(": ") > 1 and (spaced := _SPACED_PORT.search(line)):
        return f"{number}: remove the space after the colon: {spaced[1]}:{spaced[2]}"
    if "nesting depth" in problem:
        return f"{number}: a spec may nest {MAX_DEPTH} deep"
    if "single document" in context:
        return f"{number}: it must be one YAML document; remove this `---` or what follows it"
    if "undefined alias" in problem:
        return f"{number}: this *alias has no &anchor above it; if the * is text, put the value in quotes"
    if error.context_mark and error.context_mark.line + 1 != number:
        problem += f" ({context} from line {error.context_mark.line + 1})"
    return f"{number}: not valid YAML: {problem}. Check the indentation, brackets and quotes."
