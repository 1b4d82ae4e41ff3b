"""Ops that treat each element by itself, and ops that pass a value on."""

import dataclasses
import functools

from launcher.partition import sizes
from launcher.partition.graph import Node, Tensor
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.labels import Labels, apply, axes, labelled
from launcher.partition.layouts import LEAD, PARTIAL, WHOLE, Value
from launcher.partition.resharding import Sum

_SMALL, _OPS_SINCE_SUM = 1 << 14, 6
_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e
    BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics
    CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf
    Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Floor FloorDiv FloorMod
    Greater GreaterEqual Igamma Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan
    Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow Real RealDiv Reciprocal ReciprocalGrad Relu Relu6
    Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign
    Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh
    TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
"""


@rule("Identity IdentityN StopGradient PreventGradient Snapshot", always=True)
def pass_on(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    if not into.controls:
        return [dataclasses.replace(each) for each in inputs]
    outputs = []
    for value in inputs:  # One at a time, so that a sum's result need not wait for its neighbours'.
        tensor = into.op("Identity", value.tensor)
        tensor.node.origin = node.origin
        outputs.append(dataclasses.replace(value, tensor=tensor, forms={}, home=None))
        if value.recompute:
            outputs[-1].recompute = into.deferred(functools.partial(_whole_copy, into, value))
    return outputs


def _whole_copy(into: Partitioner, value: Value) -> Tensor:
    return into.op("Identity", into.whole(value))


@rule("EnsureShape")
def ensure_shape(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, wanted = inputs[0], node.outputs[0].shape
    if not value.split or wanted is None or len(wanted) != value.rank:
        return None
    if wanted[value.split.axis] not in (None, value.shape[value.split.axis]):  # Check the whole length.
        length = into.item(into.shape_of(value), value.split.axis)
        check = into.node("Assert", into.op("Equal", length, wanted[value.split.axis]), [length])
        into.controls = [*into.controls, check]
    local = [None if axis == value.split.axis else length for axis, length in enumerate(wanted)]
    checked = into.copy(node, [value.tensor], shape=local).outputs
    return into.shared(node, inputs, checked, [value.split], [value.sizes])


@rule("Add AddV2 AddN Sub Neg Cast Reshape Transpose Squeeze ExpandDims")
def stay_partial(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Applies a linear op before the sum, so that one sum serves several terms or a whole loop."""
    terms = inputs if node.kind in ("Add", "AddV2", "AddN", "Sub") else inputs[:1]
    partial = [each for each in terms if each.layout is PARTIAL]
    source, result = terms[0].tensor.dtype, node.outputs[0].dtype
    if not partial or any(each.has_several_users for each in partial):
        return None
    if source != result and not (source.is_floating and result.is_floating and source.size < result.size):
        return None
    if any(each.layout is LEAD or (each.split and not each.recompute) for each in terms):
        return None
    if node.kind != "AddN" and any(each.sizes is None or each.sizes != terms[0].sizes for each in terms[1:]):
        return None
    if into.function is into.top and any(map(_is_small_and_just_summed, terms)):
        return None  # Summed now, the other terms share that term's message instead of needing one more.
    local = [*(into.to(each, PARTIAL) for each in terms), *map(into.whole, inputs[len(terms) :])]
    return [Value(into.copy(node, local).outputs[0], PARTIAL, terms[0].sizes if terms[1:] else None)]


def _is_small_and_just_summed(term: Value) -> bool:
    """Whether a term is small and comes straight from a sum, as the mean in BatchNormalization does."""
    count = None if term.sizes is None else sizes.static(sizes.product(term.sizes))
    if term.layout is not WHOLE or count is None or count > _SMALL:
        return False
    nodes = {term.tensor.node}
    for _ in range(_OPS_SINCE_SUM):
        nodes |= {each.node for node in nodes for each in node.inputs}
    return any(isinstance(node, Sum) for node in nodes)


@rule("ConcatV2 Pack Pad StridedSliceGrad")
def assemble_partial(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Joins partial sums, as in the gradient of a weight that a loop slices, to save messages."""
    at_terms = {"ConcatV2": range(len(inputs) - 1), "Pad": [0], "StridedSliceGrad": [4]}
    terms = at_terms.get(node.kind, range(len(inputs)))
    if into.function is into.top or any(inputs[at].layout is not PARTIAL for at in terms):
        return None
    local = [each.tensor if at in terms else into.whole(each) for at, each in enumerate(inputs)]
    return [Value(into.copy(node, local).outputs[0], PARTIAL, None)]


@rule("ZerosLike OnesLike")
def like_partial(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Needs no message, since a partial sum has the shape of the total."""
    if inputs[0].layout is not PARTIAL:
        return None
    return [Value(into.copy(node, [inputs[0].tensor]).outputs[0], WHOLE, inputs[0].sizes)]


@rule(_ELEMENTWISE)
def elementwise(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    if not all(each.tensor.is_numeric for each in inputs):
        return None
    if node.attr("incompatible_shape_error") is False:  # `==` gives a scalar if the shapes don't fit.
        pairs = zip(inputs[0].shape[::-1], inputs[1].shape[::-1], strict=False)
        if not all(1 in pair or pair[0] == pair[1] for pair in pairs):
            return None
    every = axes(max(each.rank for each in inputs))
    labels = Labels([every[len(every) - each.rank :] for each in inputs], [every], broadcasts=True)
    return apply(into, node, inputs, labels)


@labelled("Select")
def select(node: Node, inputs: list[Value]) -> Labels:
    """The condition of a Select may have only the first axis."""
    return Labels([axes(each.rank) for each in inputs], [axes(inputs[1].rank)])


@labelled("Bitcast")
def bitcast(node: Node, inputs: list[Value]) -> Labels:
    """Between types of two sizes, the smaller has one more axis."""
    before, after = inputs[0].tensor.dtype.size, node.outputs[0].dtype.size
    every = axes(inputs[0].rank - (before < after))
    return Labels([every], [[*every, *[None] * (before > after)]])


@labelled("BiasAdd")
def bias_add(node: Node, inputs: list[Value]) -> Labels:
    every = axes(inputs[0].rank)
    return Labels([every], [every], unsplit=[channel_axis(node, len(every))])


@labelled("BiasAddGrad")
def bias_gradient(node: Node, inputs: list[Value]) -> Labels:
    return Labels([axes(inputs[0].rank)], [[channel_axis(node, inputs[0].rank)]])


def channel_axis(node: Node, rank: int) -> int:
    return 1 if node.attr("data_format", b"").startswith(b"NC") else rank - 1
