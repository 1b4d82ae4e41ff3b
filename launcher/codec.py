"""JSON for text that may not be UTF-8, as an argument, a path or a variable may not be.

Python holds each such byte as a lone surrogate, which msgspec refuses and the slower `json` escapes.
"""

import functools
import json
import operator
import re
from typing import Any, Generic, TypeVar

import msgspec

from launcher.text import encodable

_SURROGATE = re.compile(rb"\\ud[89a-f]")
_Value = TypeVar("_Value")


def encode(value: object, spell_out: bool = False) -> bytes:
    """Encodes losslessly. `spell_out` writes such bytes as visible escapes, for strict parsers."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        data = msgspec.to_builtins(value)
        if spell_out:
            return msgspec.json.encode(_spelt_out(data))
        return json.dumps(data, separators=(",", ":")).encode()


class Decoder(Generic[_Value]):
    def __init__(self, *kinds: Any) -> None:
        self._kind = functools.reduce(operator.or_, kinds)
        self._strict = msgspec.json.Decoder(self._kind)

    def decode(self, text: bytes, spell_out: bool = False) -> _Value:
        value: _Value
        try:
            value = self._strict.decode(text)
        except msgspec.DecodeError as error:
            if not _SURROGATE.search(text):
                raise
            try:
                data = json.loads(text)
                value = msgspec.convert(_spelt_out(data) if spell_out else data, self._kind)
            except ValueError:
                raise error from None
        return value


def _spelt_out(data: Any) -> Any:
    if isinstance(data, dict):
        return {_spelt_out(key): _spelt_out(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_spelt_out, data))
    return encodable(data) if isinstance(data, str) else data
