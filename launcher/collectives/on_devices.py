"""A step's sums as collective ops inside its graph, so that gradients stay on the GPUs.

Each worker puts these ops in place of `in_graph`'s callbacks when it loads a step, so a group can fall back
to the callbacks at any time.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from launcher.internals.collectives import EagerContext
from launcher.internals.tensorflow import AttrValue, FunctionDef, op_def
from launcher.partition.graph import as_attrs

TOKEN = "launch_all_reduce"  # of the callbacks
_SUFFIX = "_on_device"
# Clear of a strategy's keys and of `network`'s. TensorFlow ties an instance key to one length and type, and
# asks the lead about each new one. Our sums run one at a time, so those of one length and type share a key.
_GROUP_KEY, _FIRST_KEY = 1 << 21, 3 << 29
_TYPES = (tf.float32, tf.float64, tf.bfloat16, tf.float16)
_SUMMING = {"merge_op": "Add", "final_op": "Id"}
_TRIAL_S = 60


class DeviceSums:
    """One worker's sums on its device. A failure or an abort ends all the process's collective ops."""

    def __init__(self, job: str, index: int, kind: str, hint: str, rank: int, workers: int) -> None:
        """`kind` is the type of device, and `hint` is nccl or ring, in lower case."""
        self.device, self._host = (
            f"/job:{job}/replica:0/task:{index}/device:{each}:0" for each in (kind, "CPU")
        )
        self._hint = hint
        self._job, self._index, self._rank, self._workers = job, index, rank, workers

    def abort(self) -> None:
        EagerContext.of_script(self._job, self._index).abort()

    def try_out(self) -> str:
        """Runs a trial sum on all workers together. Returns what went wrong, or "" if nothing did."""
        try:
            with tf.device(self.device):
                total = tf.raw_ops.CollectiveReduceV2(
                    input=tf.one_hot(self._rank, self._workers) * (self._rank + 1),
                    group_size=self._workers,
                    group_key=_GROUP_KEY,
                    instance_key=_FIRST_KEY - 1,
                    ordering_token=[],
                    timeout_seconds=_TRIAL_S,
                    communication_hint=self._hint,
                    **_SUMMING,
                ).numpy()
        except tf.errors.OpError as error:
            return str(error.message)
        return "" if total.tolist() == list(range(1, self._workers + 1)) else f"it gave {total}"

    def lowered(self, library: Sequence[bytes]) -> list[bytes]:
        """These FunctionDefs under new names, with a collective op for each sum."""
        functions = [FunctionDef.FromString(text) for text in library]
        names = {function.signature.name for function in functions}
        for function in functions:
            function.signature.name += _SUFFIX
            for node in list(filter(_is_sum, function.node_def)):
                self._lower(function, node)
            for attr in (each for node in function.node_def for each in node.attr.values()):
                for called in (attr.func, *attr.list.func):
                    if called.name in names:
                        called.name += _SUFFIX
        return [function.SerializeToString() for function in functions]

    def _lower(self, function: Any, node: Any) -> None:
        """Replaces one callback. Its control inputs already give the one order that NCCL needs."""
        (vector, *controls), dtype = node.input, tf.as_dtype(node.attr["Tout"].list.type[0])

        def add(
            name: str, kind: str, inputs: list[str], attrs: dict[str, Any], device: str = self.device
        ) -> str:
            function.node_def.add(
                name=f"{node.name}/{name}", op=kind, input=inputs, device=device, attr=attrs
            )
            return f"{node.name}/{name}:{op_def(kind).output_arg[0].name}:0"

        def constant(name: str, value: float, dtype: Any = tf.int32) -> str:
            proto = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
            return add(name, "Const", [], {"value": proto, **as_attrs("Const", {"dtype": dtype})}, self._host)

        def reduce(name: str, inputs: list[str], dtype: Any, hint: str, device: str) -> str:
            attrs = {"T": dtype, "Nordering_token": 0, "communication_hint": hint, **_SUMMING}
            return add(name, kind := "CollectiveReduceV2", inputs, as_attrs(kind, attrs), device)

        of_integers = as_attrs("Mul", {"T": tf.int32})
        length = add("length", "Size", [vector], as_attrs("Size", {"T": dtype, "out_type": tf.int32}))
        offset = add("offset", "Mul", [length, constant("types", len(_TYPES))], of_integers)
        first = constant("first_key", _FIRST_KEY + _TYPES.index(dtype))
        key = add("instance_key", "AddV2", [first, offset], of_integers)
        group = constant("group_size", self._workers), constant("group_key", _GROUP_KEY)
        total = reduce("sum", [vector, *group, key, *controls], dtype, self._hint, self.device)
        # TensorFlow calls a sum done when NCCL's kernel ends, even if it was aborted halfway. A collective op
        # that begins after an abort does fail, so one of this worker alone keeps half a sum from the weights.
        alone = constant("one", 1), constant("own_key", _GROUP_KEY + 1 + self._rank)
        inputs = [constant("zero", 0, tf.float32), *alone, constant("check_key", _FIRST_KEY - 2 - self._rank)]
        reduce("check", [*inputs, f"^{node.name}/sum"], tf.float32, "ring", self._host)
        node.op, node.device, node.input[:] = "Identity", self.device, [total, f"^{node.name}/check"]
        node.ClearField("attr")
        node.attr["T"].type = dtype.as_datatype_enum


def has_sums(library: Sequence[bytes]) -> bool:
    return any(TOKEN.encode() in text for text in library)


def _is_sum(node: Any) -> bool:
    return bool(node.op == "EagerPyFunc" and node.attr["token"].s == TOKEN.encode())
