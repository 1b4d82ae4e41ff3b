"""From a path to its reader, and from any failure to one kind of error."""

import contextlib
import os
import pkgutil
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from launcher.weights import caffe, tf1
from launcher.weights.candidates import Candidate, choose
from launcher.weights.layout import Kind, Linear, Recurrent, WeightsError, first_line

# By name, since each needs libraries that may not be installed.
_READERS = {
    ".safetensors": "pytorch:from_safetensors",
    ".npz": "pytorch:from_npz",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".tar"), "pytorch:from_pickle"),
    ".caffemodel": "caffe:candidates",
    ".onnx": "onnx_files:candidates",
    ".keras": "keras_files:from_archive",
    **dict.fromkeys((".h5", ".hdf5"), "keras_files:from_h5"),
}
_EXTRAS = {"torch": "torch", "onnx": "weights", "safetensors": "weights", "h5py": "weights"}


def load(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    *,
    kind: Kind | None = None,
    forget_bias: float | None = None,
) -> Recurrent:
    """Read an LSTM or a GRU. Raises WeightsError, whose message names the file, the cause and the fix.

    `prefix` and `kind` choose among several. `forget_bias` is for TF1 checkpoints, which do not store it.
    What the file could not tell is in the result's `assumed`, and is warned of.
    """
    with _reading(path):
        chosen = choose(_candidates(Path(path), forget_bias), prefix, kind)
        try:
            loaded = chosen.read()
        except WeightsError as error:
            raise WeightsError(f"cannot load {chosen.name!r}: {error}") from None
    for text in loaded.assumed:
        warnings.warn(f"{path}: {text}", stacklevel=2)
    return loaded


def load_caffe_layers(path: str | os.PathLike[str]) -> dict[str, Linear]:
    """A .caffemodel's convolutions and inner products by name, for inputs with their channels last."""
    with _reading(path):
        return caffe.linear_layers(Path(path))


def _candidates(path: Path, forget_bias: float | None) -> list[Candidate]:
    checkpoint = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if path.is_dir() or os.path.exists(f"{checkpoint}.index"):
        return tf1.candidates(checkpoint, forget_bias)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise WeightsError("this is a Git LFS pointer, not the weights; run `git lfs pull`")
    if path.suffix.lower() not in _READERS:
        raise WeightsError(f"the name must end in one of {', '.join(_READERS)}, or be a TF1 checkpoint's")
    return list(pkgutil.resolve_name(f"{__package__}.{_READERS[path.suffix.lower()]}")(path))


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise WeightsError(f"{path}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise WeightsError(f"{path}: {error.strerror or error}. Check the path.") from None
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(error.name or "", "weights")
        raise WeightsError(
            f"{path}: reading it needs {error.name}: pip install 'tf-launch[{extra}]'"
        ) from None
    except Exception as error:
        raise WeightsError(
            f"{path}: it is laid out in a way that tf-launch does not know "
            f"({type(error).__name__}: {first_line(error)}). Try another of the formats that it reads."
        ) from error
