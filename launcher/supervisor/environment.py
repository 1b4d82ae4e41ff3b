"""The variables of the launcher's shell: those that `pass_env` sends, and those that stay behind."""

import os
import re
from collections.abc import Sequence

from launcher.spec import Job, Spec
from launcher.text import listing

# Each changes what a job does, or where its results go. Cache folders and device lists differ by host.
_WELL_KNOWN = re.compile(
    r"WANDB_(MODE|DISABLED|API_KEY|BASE_URL|PROJECT|ENTITY|NAME|RUN_ID|RUN_GROUP|RESUME|TAGS)"
    r"|MLFLOW_(TRACKING_(URI|TOKEN|USERNAME|PASSWORD)|EXPERIMENT_(NAME|ID)|RUN_ID)"
    r"|(COMET|NEPTUNE|CLEARML)_\w*(KEY|TOKEN|MODE|PROJECT|PROJECT_NAME|WORKSPACE|HOST)"
    r"|HF_(TOKEN|ENDPOINT|(HUB|DATASETS)_OFFLINE)|HUGGING_FACE_HUB_TOKEN|TRANSFORMERS_OFFLINE"
    r"|KAGGLE_(USERNAME|KEY)|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|PROFILE|ENDPOINT_URL)"
    r"|GOOGLE_APPLICATION_CREDENTIALS|KERAS_BACKEND|XLA_FLAGS|NCCL_(DEBUG|IB_DISABLE|P2P_DISABLE)"
    r"|TF_(USE_LEGACY_KERAS|DETERMINISTIC_OPS|CUDNN_DETERMINISTIC|ENABLE_ONEDNN_OPTS|XLA_FLAGS|GPU_ALLOCATOR)"
)


def passed(spec: Spec) -> dict[str, str]:
    return {name: os.environ[name] for name in spec.pass_env if name in os.environ}


def warnings(spec: Spec) -> list[str]:
    unset = [name for name in spec.pass_env if name not in os.environ]
    return [f"warning: `pass_env` names {listing(unset)}, which this shell does not have"] if unset else []


def unsent(spec: Spec) -> list[str]:
    """The well-known variables that this shell sets, and that the spec does not mention."""
    sections: list[Spec | Job] = [spec, *spec.cluster.values()]
    named = {*spec.pass_env, *(name for each in sections for name in (*each.env, *each.task_env))}
    return sorted(name for name in os.environ if _WELL_KNOWN.fullmatch(name) and name not in named)


def of_tensorflow(names: Sequence[str]) -> list[str]:
    """Those of the variables that matter to a task which runs no script."""
    return [name for name in names if name.startswith(("TF_", "XLA_", "NCCL_")) and "KERAS" not in name]


def staying_behind(names: Sequence[str], spec: Spec) -> tuple[str, str]:
    """The warning that these variables will not reach other hosts, and its cure."""
    verb, them = ("is", "it") if len(names) == 1 else ("are", "them")
    return (
        f"{listing(names)} {verb} set in this shell, and will not be on other hosts.",
        f"To send {them}, put `pass_env: [{', '.join([*spec.pass_env, *names])}]` in the spec.",
    )
