"""Values that are plainly no secret, and so may be recorded."""

import re

_KNOWN_NAME = re.compile(
    r"(TF(?!_VAR_)|KERAS|XLA|CUDA|NVIDIA|NCCL|OMP|KMP|MKL|OPENBLAS|ONEDNN|GRPC|GLOG|MALLOC|LC|XDG|SLURM)_\w+"
    r"|PYTHON[A-Z]+|(LD_LIBRARY_)?PATH|LD_PRELOAD|LANG|TZ|HOME|TMPDIR|(OLD)?PWD|USER|LOGNAME|HOSTNAME|TERM"
    r"|VIRTUAL_ENV|CONDA_(PREFIX|DEFAULT_ENV)|AWS_(DEFAULT_)?REGION|WANDB_(PROJECT|ENTITY|RUN_GROUP)"
)
_NUMBER = r"[-+]?(\d{1,9}(\.\d{0,17})?|\.\d{1,17})([eE][-+]?\d{1,3})?"
_WORD = r"[A-Z]?[a-z]{1,10}|[A-Z]{1,8}|(mixed_)?(b?float|fp|bf|u?int)(8|16|32|64)"
_PLAIN = re.compile(rf"{_NUMBER}(, ?{_NUMBER})*|{_WORD}|")
_PATH = re.compile(r"(?:(?:gs|s3|hdfs|file)://|(?:~|\.\.?)?/|(?=[a-z]+/))(.*)")
_PART_OF_PATH = re.compile(r"[A-Z]?[a-z]{1,16}\d{0,4}|\d{0,8}")
_PLACEHOLDER = re.compile(r"\$\{?(task_index|job_name|\w+_hosts)\b\}?")


def is_known(name: str) -> bool:
    """Whether this is a variable of the system, or of TensorFlow and what it runs on."""
    return bool(_KNOWN_NAME.fullmatch(name))


def is_plain(value: str) -> bool:
    """Whether the value is a number, a list of numbers, a short word, or a path made of those."""
    value, placeholders = _PLACEHOLDER.subn("0", value)
    path = _PATH.fullmatch(value)
    if placeholders and not path:
        return _is_made_of_words(value)
    return bool(_PLAIN.fullmatch(value) or (path and _is_made_of_words(path[1])))


def _is_made_of_words(text: str) -> bool:
    return all(map(_PART_OF_PATH.fullmatch, re.split(r"[-/_.*]", text)))
