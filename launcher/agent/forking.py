"""Deciding whether a script could tell that TensorFlow was imported before it started."""

import ast
import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Literal

# Importing these changes nothing that TensorFlow reads when it is imported.
_HARMLESS = {*sys.stdlib_module_names, "absl", "click", "launcher", "numpy", "psutil", "rich", "yaml"}
_IMPORT_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}

# fork: from a process that has imported TensorFlow.
# early: in an interpreter of its own, held at the end of its `import tensorflow` until the servers are up.
# late: in an interpreter of its own, held before its first line.
Way = Literal["fork", "early", "late"]


def way_to_start(script: Path) -> Way:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return "late"  # Python itself says what is wrong with it.
    untouched = sys.platform == "linux"
    for statement in statements:
        for package in _imported(statement):
            if package in _IMPORT_TENSORFLOW:
                return "fork" if untouched and not _shadows_a_module(script.resolve().parent) else "early"
            untouched &= package in _HARMLESS
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        untouched &= is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)
    return "late"


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return ["." if statement.level else (statement.module or "").partition(".")[0]]
    return []


def _shadows_a_module(folder: Path) -> bool:
    """Under `python JOB.py`, a module beside the script wins over an installed one of the same name."""
    for path in (*folder.glob("*.py"), *(init.parent for init in folder.glob("*/__init__.py"))):
        if path.stem.isidentifier() and not path.stem.startswith("__"):
            installed = importlib.util.find_spec(path.stem)
            if installed and not Path(installed.origin or "/").is_relative_to(path):
                return True
    return False
