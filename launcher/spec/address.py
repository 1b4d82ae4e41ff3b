"""`host:port`, as people type it."""

import functools
import ipaddress
import re
import socket
from typing import NamedTuple

LOCALHOST = "localhost"
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")


class Address(NamedTuple):
    host: str
    port: int | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parses `host[:port]`. Raises ValueError, with the fix as its message."""
        text = text.strip().removeprefix("grpc://")
        port: str | None
        if text.isdecimal():
            raise ValueError(f"a port needs a host: write localhost:{text}")
        if "," in text:
            raise ValueError(f"write several addresses as a list: [{text}]")
        if re.search(r"\s", text):
            raise ValueError("an address has no spaces: write host:port, and a comma between two addresses")
        if bracketed := _BRACKETED.fullmatch(text):
            host, port = bracketed.groups()
            if not isinstance(_ip(host), ipaddress.IPv6Address):
                raise ValueError("only an IPv6 address goes in brackets, such as [::1]:2222")
            host = str(_ip(host))
        elif text.count(":") > 1:
            raise ValueError("write host:port; an IPv6 address goes in brackets, such as [::1]:2222")
        else:
            host, colon, rest = text.partition(":")
            port = rest if colon else None
            _check_host(host)
        if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise ValueError("the port must be a number from 1 to 65535; leave it out to get a free one")
        return cls(LOCALHOST if host.lower() == LOCALHOST else host, int(port) if port else None)

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return self.host == LOCALHOST or (ip is not None and ip.is_loopback)

    @property
    def machine(self) -> str:
        """The host, or `localhost` for any name of this machine. It uses no DNS, which could hang."""
        if self.is_loopback or self.host.lower() in _own_names():
            return LOCALHOST
        return LOCALHOST if _ip(self.host) and self.host in _own_ips() else self.host.lower()


def _check_host(host: str) -> None:
    if host.startswith("-"):
        raise ValueError("a host name cannot start with '-'")
    if "@" in host:
        raise ValueError("leave the user's name out here; it goes before a task's host, or under `user`")
    if not _HOST_NAME.fullmatch(host):
        raise ValueError("write host:port, such as localhost:2222")
    if re.fullmatch(r"[0-9.]+", host) and not _ip(host):
        raise ValueError("this is not an IPv4 address; write one such as 127.0.0.1:2222")


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@functools.cache
def _own_names() -> set[str]:
    name = socket.gethostname().lower()
    return {name, name.partition(".")[0], "0.0.0.0", "::"}


@functools.cache
def _own_ips() -> set[str]:
    import psutil

    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
