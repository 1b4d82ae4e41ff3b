"""Deciding whether a program could tell that TensorFlow was imported before it started."""

import ast
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from launcher import program

# Importing these changes nothing that TensorFlow reads when it is imported.
_HARMLESS = {*sys.stdlib_module_names, "absl", "click", "launcher", "numpy", "psutil", "rich", "yaml"}
_HARMLESS_CALLS = {"dataclass", "field", "getLogger", "namedtuple", "Path", "TypeVar", "auto", "compile"}
_HARMLESS_DECORATORS = {"dataclass", "property", "staticmethod", "classmethod", "cache", "cached_property"}
_IMPORT_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_MOST_FILES = 200

# fork: from a process that has imported TensorFlow.
# early: in an interpreter of its own, held at the end of its `import tensorflow` until the servers are up.
# late: in an interpreter of its own, held before its first line.
Way = Literal["fork", "early", "late"]


def way_to_start(script: Path) -> Way:
    return _Reading([str(script.resolve().parent)]).way([script])


def way_to_start_module(module: str, search_path: Sequence[str]) -> Way:
    return _Reading(search_path).way(program.main_files(module, search_path) or [])


class _Reading:
    """Follows the program's top level, and its own modules', up to the first import of TensorFlow."""

    def __init__(self, search_path: Sequence[str]) -> None:
        self._search_path = search_path
        self._untouched = sys.platform == "linux"
        self._seen: set[Path] = set()

    def way(self, files: Sequence[Path]) -> Way:
        if not any(map(self._imports_tensorflow, files)):
            return "late"
        return "fork" if self._untouched and not _shadows_a_module(Path(self._search_path[0])) else "early"

    def _imports_tensorflow(self, file: Path) -> bool:
        if file in self._seen:
            return False
        self._seen.add(file)
        try:
            if len(self._seen) > _MOST_FILES:
                raise ValueError
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(file.read_bytes()).body
            return any(self._follow(statement, file) for statement in statements)
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._untouched = False  # Python itself says what is wrong with it.
            return False

    def _follow(self, statement: ast.stmt, file: Path) -> bool:
        if isinstance(statement, ast.Import):
            return any(self._import(alias.name, [], self._search_path) for alias in statement.names)
        if isinstance(statement, ast.ImportFrom):
            names, module = [alias.name for alias in statement.names], statement.module or ""
            if not statement.level:
                return self._import(module, names, self._search_path)
            package = file.absolute().parents[min(statement.level, len(file.absolute().parents)) - 1]
            return self._import(f"{package.name}.{module}".rstrip("."), names, [str(package.parent)])
        self._untouched &= _only_defines(statement)
        return False

    def _import(self, module: str, names: list[str], search_path: Sequence[str]) -> bool:
        top = module.partition(".")[0]
        if top in _IMPORT_TENSORFLOW:
            return True
        own = program.files_of(module, search_path, installed_too=False)
        if own is None:  # The program's own package may be installed, as with a `src` folder.
            roots = [each.parent for file in self._seen for each in file.parents if each.name == top]
            own = program.files_of(module, search_path := list(map(str, roots)), installed_too=False)
        if own is None or (top in _HARMLESS and not own):
            self._untouched &= top in _HARMLESS
            return False
        inner = (program.files_of(f"{module}.{name}", search_path, installed_too=False) for name in names)
        return any(map(self._imports_tensorflow, [*own, *(file for files in inner for file in files or ())]))


def _only_defines(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign | ast.Expr):
        return False
    for node in _executed(statement):
        is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_store or isinstance(node, ast.Import | ast.ImportFrom | ast.AugAssign):
            return False
        if isinstance(node, ast.Call) and _name(node.func) not in _HARMLESS_CALLS:
            return False
        for decorator in getattr(node, "decorator_list", ()):
            if not isinstance(decorator, ast.Call) and _name(decorator) not in _HARMLESS_DECORATORS:
                return False
    return True


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with a statement. A function's body does not run when it is defined."""
    yield node
    body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else ()
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _executed(child)


def _name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _shadows_a_module(folder: Path) -> bool:
    """Under `python JOB.py`, a module beside the script wins over an installed one of the same name."""
    for path in (*folder.glob("*.py"), *(init.parent for init in folder.glob("*/__init__.py"))):
        if path.stem.isidentifier() and not path.stem.startswith("__"):
            installed = importlib.util.find_spec(path.stem)
            if installed and not Path(installed.origin or "/").is_relative_to(path):
                return True
    return False
