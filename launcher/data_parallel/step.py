"""A traced function, ready for sharing: which of its arguments have rows, and its partitioned programs."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from launcher import partition
from launcher.data_parallel.program import Executable, Inputs, Loaded, Place, Program, Source
from launcher.internals import tensorflow as internals
from launcher.internals.graphs import has_jit_compile
from launcher.partition import atomic, prelude, products, reading, writing
from launcher.partition.graph import Function, Node, Tensor, UnsupportedError, as_attrs
from launcher.partition.layouts import LEAD, WHOLE, Layout, Split
from launcher.partition.messages import Transport
from launcher.records.op_names import is_gradient

_LAYOUTS: dict[Source, Layout] = {Source.ROWS: Split(0), Source.LEAD: LEAD}
_SPARSE = ("ResourceGather", "ResourceScatter", "ResourceSparse", "ResourceStridedSlice")
_WRITES = re.compile("Assign|Apply|Scatter|Rng|^Stateful(?!Partitioned)|CountUp")
_COPIED_TYPES = frozenset(
    tf.as_dtype(f"{kind}{bits}")
    for kind, widths in {"float": (16, 32, 64), "int": (8, 16, 32, 64), "uint": (8, 16, 32, 64)}.items()
    for bits in widths
) | {tf.bfloat16, tf.bool, tf.complex64, tf.complex128}
_numbers = itertools.count()


class Variant(NamedTuple):
    """The step for one choice of arguments with rows."""

    partitioned: partition.Partitioned
    own: Executable  # the lead's
    others: Program
    at_risk: set[int]  # the variables that a failed step may have written, by their argument


class Step:
    """One traced function. This or `variant` raises UnsupportedError if it has to run in one process."""

    def __init__(self, concrete: Any, transport: Transport) -> None:
        self._transport = transport
        self._name = f"shared_step_{next(_numbers)}"
        traced = reading.read(concrete.graph, outputs=internals.output_count(concrete))
        nodes = list(traced.all_nodes())
        self.has_gradients = any(is_gradient(node.name) for node in nodes)
        self._has_draws = any(node.is_stateful and "seed2" in node.attrs for node in nodes)
        if has_jit_compile(concrete):
            traced = _as_compiled(traced, nodes, self.has_gradients)
        if internals.multiplies_with_eigen():
            products.transpose_rows(traced)
        explicit = len(traced.arguments) - len(concrete.captured_inputs)
        variables = {explicit + at: each for at, each in captured_variables(concrete).items()}
        before, self._traced, kept = prelude.cut(traced, variables, range(explicit))
        self._prelude = before and Loaded(serialised(writing.write(before, f"{self._name}_prelude")))
        self.variables: dict[int, Any] = {}  # by the position of their argument
        sources = []
        for at, argument in enumerate(self._traced.arguments):
            original = kept[at] if at < len(kept) else -1
            if original in variables:
                self.variables[at] = variables[original]
                sources.append(Source.VARIABLE)
            elif not argument.is_numeric:
                sources.append(Source.LEAD)
            else:
                sources.append(Source.CONSTANT if original >= explicit else Source.FED)
        pairs = enumerate(zip(sources, self._traced.arguments, strict=True))
        may_have_rows = [at for at, (how, each) in pairs if how is Source.FED and each.shape]
        self.inputs = Inputs(kept, sources, may_have_rows)
        uses = self._uses_of_variables()
        self.read_only = {at for at, kinds in uses.items() if kinds <= {"ReadVariableOp"}}
        self.sparse = {at for at, kinds in uses.items() if any(kind.startswith(_SPARSE) for kind in kinds)}
        self.unwritten = {at for at, kinds in uses.items() if not any(map(_WRITES.search, kinds))}
        self.is_atomic = False  # whether new variants delay their writes until their last message
        self.latest: Variant | None = None
        self._variants: dict[tuple[int, ...], Variant | str] = {}  # or why there is none
        self.counters: dict[int, Any] = {}  # Its variants continue one stream of random numbers.
        self._unpartitioned: Loaded | None = None

    @property
    def has_prelude(self) -> bool:
        return bool(self._prelude)

    @property
    def can_run_as_traced(self) -> bool:
        """Whether the original function can run in place of `run_alone`."""
        return not (self._prelude or self._has_draws)

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        """The program's arguments, from the traced function's inputs and captures. This runs the prelude."""
        return [*(given[at] for at in self.inputs.kept), *(self._prelude(given) if self._prelude else ())]

    def rows(self, arguments: Sequence[Any], workers: int) -> tuple[int, tuple[int, ...]]:
        return self.inputs.rows(arguments, workers)

    def variant(self, with_rows: tuple[int, ...], total: int) -> Variant:
        if with_rows not in self._variants:
            try:
                self._variants[with_rows] = self._partition(with_rows, total)
            except UnsupportedError as error:
                self._variants[with_rows] = str(error)
        if isinstance(found := self._variants[with_rows], str):
            raise UnsupportedError(found)
        self.latest = found if with_rows else self.latest
        return found

    def draws(self, variant: Variant) -> Any:
        return self.counters.get(variant.others.draws, variant.own.draws)

    def run(self, variant: Variant, place: Place, arguments: Sequence[Any]) -> list[Any]:
        """Computes the lead's rows of the step."""
        variant.own.draws = self.draws(variant)
        outputs = variant.own(place, arguments)
        self.counters[variant.others.draws] = variant.own.draws
        return outputs

    def run_alone(self, arguments: Sequence[Any]) -> list[Any]:
        with contextlib.suppress(UnsupportedError):
            if self._has_draws:
                return self.run(self.variant((), 0), Place(0, 1, 1, 0, 1), arguments)
        if not self._unpartitioned:
            self._unpartitioned = Loaded(serialised(writing.write(self._traced, f"{self._name}_alone")))
        return self._unpartitioned(arguments)

    def _partition(self, with_rows: tuple[int, ...], total: int) -> Variant:
        sources = [Source.ROWS if at in with_rows else each for at, each in enumerate(self.inputs.sources)]
        made = partition.partition(
            self._traced,
            [_LAYOUTS.get(each, WHOLE) for each in sources],
            self._transport,
            rows=total or 1,
            unsplit=[at for at in self.inputs.batched if at not in with_rows],
            weights={tuple(each.shape) for each in self.variables.values() if each.shape.rank is not None},
            is_portable=is_built_in,
            entropy=int.from_bytes(os.urandom(8)),
        )
        at_risk = self.variables.keys() - self.unwritten
        if self.is_atomic:
            written, arguments = atomic.defer_effects(made), made.function.arguments[-len(sources) :]
            if written.issubset(arguments):
                at_risk = {at for at in at_risk if arguments[at] in written}
        name, nodes = f"{self._name}_{len(self._variants)}", list(made.function.all_nodes())
        dtypes = [each.dtype.as_datatype_enum for each in self._traced.arguments]
        library = serialised(writing.write(made.function, name))
        has_checks = any(node.kind.startswith(("Assert", "CheckNumerics")) for node in nodes)
        own = Program(name, library, sources, dtypes, len(self._traced.outputs), made.draws, has_checks)
        if any(node.is_lead_only for node in nodes):
            library = serialised(writing.write(made.function, f"{name}_w", is_lead=False))
        return Variant(made, Executable(own), own._replace(library=library), at_risk)

    def _uses_of_variables(self) -> dict[int, set[str]]:
        """For each variable, the kinds of op that may get its handle."""
        kinds: dict[Tensor, set[str]] = collections.defaultdict(set)
        for node in self._traced.nodes():
            inner = {each.kind for function in node.functions for each in function.all_nodes()}
            for tensor in node.inputs:
                kinds[tensor] |= {node.kind, *inner} if tensor.dtype == tf.resource else set()
        return {at: kinds[self._traced.arguments[at]] for at in self.variables}


def captured_variables(concrete: Any) -> dict[int, Any]:
    """A function's variables, by position in its captures. A strategy's variable counts as its parts."""
    parts = (part for each in concrete.graph.variables for part in getattr(each, "values", None) or [each])
    handles = {id(each.handle): each for each in parts if each.dtype in _COPIED_TYPES}
    return {at: handles[id(each)] for at, each in enumerate(concrete.captured_inputs) if id(each) in handles}


def is_built_in(kind: str) -> bool:
    """Whether an op is TensorFlow's own. The other workers lack those that the script has loaded."""
    return hasattr(tf.raw_ops, kind) or kind.startswith(("Xla", "_"))


def _as_compiled(traced: Function, nodes: list[Node], has_sums: bool) -> Function:
    """Wraps a `jit_compile` function in a compiled call, unless it is sure to need sums inside."""
    if not has_sums:
        outer, traced.is_compiled = Function(), True
        outer.arguments = [outer.new_argument(each.dtype, each.shape) for each in traced.arguments]
        types = {
            "Tin": [each.dtype for each in traced.arguments],
            "Tout": [each.dtype for each in traced.outputs],
        }
        attrs = as_attrs(kind := "StatefulPartitionedCall", types)
        attrs |= {"_XlaMustCompile": internals.AttrValue(b=True), "f": internals.AttrValue()}
        call = Node(outer, "compiled", kind, list(outer.arguments), types["Tout"], attrs)
        for tensor, inner in zip(call.outputs, traced.outputs, strict=True):
            tensor.shape = inner.shape
        call.called["f"], outer.outputs, outer.effects = [traced], list(call.outputs), [call]
        return outer
    if needy := next((node for node in nodes if node.kind.startswith("Xla")), None):
        raise UnsupportedError(f"{needy.kind} needs XLA, which cannot compile a sum over the workers")
    return traced


def serialised(library: list[Any]) -> list[bytes]:
    return [each.SerializeToString() for each in library]
