"""TensorFlow's private names for running its collective ops beside a script."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

# Collectives cut what they send into pieces of 4 kB, each allocated anew. These take a tenth less time.
CHUNK_BYTES = 1 << 16
_enable = pywrap_tfe.TFE_EnableCollectiveOps  # unhooked, since the hooks are for the script's context


class EagerContext:
    """An eager context whose collective ops are enabled."""

    def __init__(self, handle: Any, job: str, index: int) -> None:
        self._handle, self._device = handle, f"/job:{job}/replica:0/task:{index}/device:CPU:0"

    @classmethod
    def of_script(cls, job: str, index: int) -> "EagerContext":
        return cls(context.context()._handle, job, index)

    @classmethod
    def beside_script(cls, cluster: Mapping[str, Sequence[str]], job: str, index: int) -> "EagerContext":
        """A second context, since enabling collectives on the script's own would lose its variables.

        Each call makes it forget all earlier groups.
        """
        server = _server(_config(), cluster, job, index)
        _enable(handle := _new_handle(cluster[job][index]), server.SerializeToString())
        return cls(handle, job, index)

    def execute(self, kind: str, inputs: Sequence[Any], *attrs: Any) -> Any:
        """Runs one op and returns its output. `attrs` has each name and then its value."""
        try:
            return pywrap_tfe.TFE_Py_Execute(self._handle, self._device, kind, list(inputs), attrs, 1)[0]
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None

    def abort(self) -> None:
        """Makes all of its collective ops fail, from now on."""
        pywrap_tfe.TFE_AbortCollectiveOps(self._handle, tf.errors.UNAVAILABLE, "the group was given up")


def is_untouched() -> bool:
    """Whether the script's context has no devices yet, and no cluster."""
    eager = context.context()
    return eager._context_handle is None and not (eager._server_def or eager._collective_ops_server_def)


def enable_for_script(cluster: Mapping[str, Sequence[str]], job: str, index: int) -> None:
    """Enables collective ops in the script's own context, which must be `is_untouched`."""
    eager = context.context()
    eager.enable_collective_ops(_server(eager.config, cluster, job, index))
    eager.ensure_initialized()


def configure_as_strategy(eager: Any, cluster: Mapping[str, Sequence[str]], job: str, index: int) -> None:
    """Enables collective ops as MultiWorkerMirroredStrategy does, but for its coordination service."""
    eager.configure_collective_ops(
        collective_leader=_leader(cluster), device_filters=(f"/job:{job}/task:{index}",)
    )
    eager.enable_collective_ops(_server_def(eager.config, cluster, job, index))


def asks_for_nccl(strategy: Any) -> bool:
    return bool(strategy.extended._communication_options.implementation.value == "NCCL")


def _server(config: Any, cluster: Mapping[str, Sequence[str]], job: str, index: int) -> Any:
    config.experimental.collective_group_leader = _leader(cluster)
    config.device_filters.append(f"/job:{job}/task:{index}")
    return _server_def(config, cluster, job, index)


def _leader(cluster: Mapping[str, Sequence[str]]) -> str:
    return f"/job:{'chief' if 'chief' in cluster else 'worker'}/replica:0/task:0"


def _server_def(config: Any, cluster: Mapping[str, Sequence[str]], job: str, index: int) -> Any:
    jobs = tf.train.ClusterSpec(cluster).as_cluster_def()
    return tf.train.ServerDef(
        cluster=jobs, default_session_config=config, job_name=job, task_index=index, protocol="grpc"
    )


def _config() -> Any:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=1)
    config.experimental.recv_buf_max_chunk = CHUNK_BYTES
    config.experimental.disable_thread_spinning = True
    return config


@functools.cache
def _new_handle(address: str) -> Any:
    """A context for this address. It is never freed, since TensorFlow cannot stop a server."""
    context.ensure_initialized()  # The first context in a process sizes the pool of compute threads.
    options = pywrap_tfe.TFE_NewContextOptions()
    try:
        pywrap_tfe.TFE_ContextOptionsSetConfig(options, _config().SerializeToString())
        handle = pywrap_tfe.TFE_NewContext(options)
    finally:
        pywrap_tfe.TFE_DeleteContextOptions(options)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle
