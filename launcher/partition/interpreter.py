"""The pass: it walks a traced function, and has each op's rule write what a worker runs in its place."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from launcher.partition import folding, sizes
from launcher.partition.graph import Function, Node, Tensor, UnsupportedError
from launcher.partition.layouts import LEAD, WHOLE, Layout, UnknownError, Value
from launcher.partition.messages import Message, Transport
from launcher.partition.resharding import Resharder
from launcher.partition.sizes import Size, Sizes
from launcher.partition.work import Cost, is_heavy

# A rule declines by returning None or raising UnknownError.
Rule = Callable[["Partitioner", Node, list[Value]], list[Value] | None]
RULES: dict[str, list[Rule]] = collections.defaultdict(list)
# The rules of these ops are asked even if every input is whole, and decide what needs the lead.
ALWAYS_ASKED: set[str] = set()
SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")
_ON_VARIABLES = (
    *("Assign", "ReadVariable", "_ReadVariables", "ResourceApply", "ResourceSparseApply", "ResourceScatter"),
    *("ResourceGather", "ResourceStridedSliceAssign", "ResourceCountUpTo", "VariableShape"),
    *("RngReadAndSkip", "RngSkip", "StatefulUniform", "StatefulStandardNormal", "StatefulTruncatedNormal"),
    *("StatefulRandomBinomial", "VarIsInitialized", "DisableCopyOnRead"),
)
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
_MOST_RECOMPUTED = 60
_Result = TypeVar("_Result")


def rule(kinds: str, always: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for kind in kinds.split():
            RULES[kind].append(function)
        ALWAYS_ASKED.update(kinds.split() * always)
        return function

    return register


class Partitioner(Resharder):
    def __init__(
        self, rows: Size, transport: Transport, is_portable: Callable[[str], bool], entropy: int
    ) -> None:
        super().__init__(Function(), rows)
        self.transport, self._is_portable, self.entropy = transport, is_portable, entropy
        self._values: dict[Tensor, Value] = {}  # by the traced tensor
        self.costs: dict[Node, Cost] = {}
        self.sent: dict[Node, Message] = {}
        self.is_compiled = False  # while inside a function that XLA compiles
        self.splits_lists = True  # and optionals
        # How many numbers each stateful random op has drawn: the second argument, and the last output.
        self.top.arguments.append(self.top.new_argument(tf.int64, (None,)))
        self.draws: dict[Node, Tensor] = {}  # by the traced op, as they stand

    def run(self, traced: Function, arguments: Sequence[Value]) -> list[Value]:
        """Rewrites a traced function into the function under construction, and returns its outputs."""
        nodes = traced.nodes()
        users = collections.Counter(traced.outputs)
        users.update(each for node in nodes if node.kind not in SHAPE_READERS for each in node.inputs)
        values = self._values
        values |= {
            tensor: self._refined(value, tensor, users[tensor])
            for tensor, value in zip(traced.arguments, arguments, strict=True)
        }
        done: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            inputs = [values[each] for each in node.inputs]
            self.scope, self.controls = node.name, [new for old in node.controls for new in done[old]]
            outputs = self._rewrite(node, inputs)
            own = [each for each in self.made if each.origin is node.origin] or self.made[-1:]
            # If an op is left out, whatever waited for it waits for its predecessors instead.
            earlier = (each.tensor.node for each in inputs if each.tensor.node.function is self.function)
            done[node] = own or [*self.controls, *earlier]
            for value, known in zip(outputs, folding.fold(node, inputs) or (), strict=False):
                value.known = known
            for tensor, value in zip(node.outputs, outputs, strict=True):
                values[tensor] = self._refined(value, tensor, users[tensor])
        self.controls = ()
        self.function.effects += [new for old in traced.effects for new in done[old]]
        return [values[each] for each in traced.outputs]

    def replicate(
        self, node: Node, inputs: list[Value], shapes: Sequence[Sizes | None] | None = None
    ) -> list[Value]:
        """Has every worker run the op on whole inputs, as one process would."""
        new = self.copy(node, [self.whole(each) for each in inputs])
        if node.kind == "DynamicPartition":
            new = self._with_own_lengths(new)
        return self._unshared(node, new, inputs, WHOLE, shapes)

    def shared(
        self,
        node: Node,
        inputs: list[Value],
        results: Iterable[Tensor],
        layouts: Iterable[Layout],
        shapes: Iterable[Sizes | None],
        may_recompute: bool = True,
    ) -> list[Value]:
        """The values of an op that has worked on this worker's share."""
        outputs = [Value(*each) for each in zip(results, layouts, shapes, strict=True)]
        self.costs[outputs[0].tensor.node] = Cost(node, inputs, outputs, None, is_shared=True)
        split = [each for each in inputs if each.split]
        depth = 1 + max((each.depth for each in split), default=0)
        is_repeatable = not (node.is_stateful or is_heavy(node)) and depth < _MOST_RECOMPUTED
        # Adam squares an embedding's gradient, which it has gathered already.
        if node.kind == "Square" and WHOLE in inputs[0].forms and not inputs[0].recompute:
            self._let_recompute(node, inputs, outputs, _MOST_RECOMPUTED)
        elif may_recompute and is_repeatable and all(each.recompute for each in split):
            self._let_recompute(node, inputs, outputs, depth)
        return outputs

    def deferred(self, write: Callable[[], _Result]) -> Callable[[], _Result]:
        """Wraps `write`, to add its nodes only when first needed, but with the present scope and controls."""
        function, scope, controls = self.function, self.scope, self.controls

        @functools.cache
        def later() -> _Result:
            with self.inside(function, scope):
                self.controls = controls
                return write()

        return later

    def inputs_of(self, node: Node) -> list[Value]:
        """The input values of a traced node that has been rewritten."""
        return [self._values[each] for each in node.inputs]

    def _with_own_lengths(self, partition: Node) -> Node:
        """Reslices a DynamicPartition's outputs, which Grappler wrongly takes to be equally long."""
        chosen, parts = self.op("Reshape", partition.inputs[1], [-1]), []
        for part in partition.outputs:
            length = self.op("Sum", self.cast(self.op("Equal", chosen, part.index), tf.int32), 0)
            parts.append(self.op("GatherV2", part, self.op("Range", 0, length, 1), 0))
        return self.node("IdentityN", parts)

    def _let_recompute(self, node: Node, inputs: list[Value], outputs: list[Value], depth: int) -> None:
        culprit = next((each.culprit for each in inputs if each.culprit), None)

        @self.deferred
        def wholes() -> list[Tensor]:
            new = self.copy(node, [self.whole(each) for each in inputs])
            self.costs[new] = Cost(node, inputs, outputs, culprit)
            return new.outputs

        for index, value in enumerate(outputs):
            value.recompute, value.depth = (lambda index=index: wholes()[index]), depth
            value.culprit = culprit

    def _rewrite(self, node: Node, inputs: list[Value]) -> list[Value]:
        is_asked = node.kind in ALWAYS_ASKED
        needs_lead = self._needs_lead(node, inputs)
        is_plain = all(each.layout is WHOLE for each in inputs) and all(
            each.shape is not None and None not in each.shape for each in node.outputs
        )
        if is_asked or not (needs_lead or is_plain):
            for each in RULES.get(node.kind, ()):
                self.made = []
                with contextlib.suppress(UnknownError):
                    if (outputs := each(self, node, inputs)) is not None:
                        return outputs
        self.made = []
        return self._on_lead(node, inputs) if needs_lead else self.replicate(node, inputs)

    def _needs_lead(self, node: Node, inputs: list[Value]) -> bool:
        """Whether only the lead can run the op: a callback, a print, or any state other than a variable."""
        if node.called:
            return False
        if any(each.layout is LEAD and not each.tensor.is_numeric for each in inputs):
            return True
        has_function = any(each.HasField("func") for each in node.attrs.values())
        is_random = "seed2" in node.attrs  # Fractional pooling draws, although it is not marked as stateful.
        if has_function or is_random or "PyFunc" in node.kind or not self._is_portable(node.kind):
            return True
        return node.is_stateful and not (node.kind in _CHECKS or node.kind.startswith(_ON_VARIABLES))

    def _on_lead(self, node: Node, inputs: list[Value]) -> list[Value]:
        if any(each.tensor.dtype == tf.resource and each.layout is WHOLE for each in inputs):
            raise UnsupportedError(f"{node.kind} uses a variable in a way that only the lead can")
        new = self.copy(node, [each.tensor if each.layout is LEAD else self.whole(each) for each in inputs])
        new.is_lead_only = True
        return self._unshared(node, new, inputs, LEAD, None)

    def _unshared(
        self,
        node: Node,
        new: Node,
        inputs: list[Value],
        layout: Layout,
        shapes: Sequence[Sizes | None] | None,
    ) -> list[Value]:
        was_split = any(each.split and not each.recompute for each in inputs)
        culprit = node if was_split else next((each.culprit for each in inputs if each.culprit), None)
        shapes = shapes or [sizes.of_shape(each.shape) if each.is_numeric else None for each in node.outputs]
        pairs = zip(new.outputs, shapes, strict=True)
        outputs = [Value(tensor, layout, shape, culprit=culprit) for tensor, shape in pairs]
        self.costs[new] = Cost(node, inputs, outputs, culprit)
        if not (culprit or layout is LEAD):
            return outputs
        return [
            self.split_if_rows(self._refined(*each, 1)) for each in zip(outputs, node.outputs, strict=True)
        ]

    def _refined(self, value: Value, traced: Tensor, users: int) -> Value:
        """The value, with what TensorFlow knows of its shape and whether it has several users."""
        shape: Any = value.sizes
        if value.known is not None and traced.is_numeric:
            shape = value.known.shape
        elif traced.shape is not None and traced.dtype not in (tf.variant, tf.resource):
            if shape is None or len(shape) != len(traced.shape):
                assert not value.split, f"{traced.node} has another rank than its rule says"
                shape = sizes.of_shape(traced.shape)
            axis = value.split.axis if value.split else None
            pairs = enumerate(zip(shape, traced.shape, strict=True))
            is_free = isinstance(self.rows, int)  # Or a fixed length would hide that an axis has the rows.
            shape = tuple(
                own if fixed is None or (at == axis and not is_free) else fixed for at, (own, fixed) in pairs
            )
        if shape == value.sizes and (users <= 1 or value.has_several_users):
            return value
        return dataclasses.replace(value, sizes=shape, has_several_users=value.has_several_users or users > 1)
