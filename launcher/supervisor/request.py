"""What the user asked to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.events import TraceMode
from launcher.spec import Spec


@dataclass(frozen=True)
class Request:
    spec: Spec
    script: str = ""  # none for a cluster that lives inside another program
    arguments: Sequence[str] = ()
    out: Path | None = None
    trace: TraceMode = "sample"
    quiet: bool = False
    verbose: bool = False
