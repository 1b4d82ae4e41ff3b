"""What an agent hands to an interpreter that it starts."""

import signal
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from launcher.records.protocol import Spawn

STACK_SIGNAL = signal.SIGURG  # Ignored by default, and almost never used by programs.
MOST_TASKS = 60  # in one request, which can carry 253 descriptors
GRPC_OPTIONS = "TF_GRPC_DEFAULT_OPTIONS"
GRPC_GREETING = "grpc.http_connect_server"  # A channel then begins with HTTP's CONNECT to this value.
_GRPC_DEFAULTS = (
    "grpc.enable_http_proxy=0",  # A proxy variable silently stalls even a cluster on localhost.
    "grpc.initial_reconnect_backoff_ms=100",  # Or dialling a peer too early costs over a second.
    "grpc.max_reconnect_backoff_ms=100",
)


class Descriptors(NamedTuple):
    channel: int
    stdout: int
    stderr: int
    stack: int


class Orders(Struct):
    spawn: Spawn
    fork: bool
    is_for_servers: bool  # with no script among them, so Keras is not imported
    hold_at_import: bool
    open_files: int


def with_grpc_options(env: Mapping[str, str], password: str = "") -> dict[str, str]:
    own = env.get(GRPC_OPTIONS, "")
    missing = [option for option in _GRPC_DEFAULTS if option.partition("=")[0] not in own]
    missing += [f'{GRPC_GREETING}="{password}"'] if password else []
    return {**env, GRPC_OPTIONS: ",".join(filter(None, [own, *missing]))}
