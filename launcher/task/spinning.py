"""Making TensorFlow's idle threads sleep. One that spins takes a core from gRPC, or from another worker."""

from typing import Any

from launcher.internals import table


def install() -> None:
    usual = table.CONTEXT_CONFIG.get().fget

    def config(context: Any) -> Any:
        found = usual(context)
        found.experimental.disable_thread_spinning = True
        return found

    table.CONTEXT_CONFIG.replace(property(config))
