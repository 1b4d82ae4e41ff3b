"""Fused batch normalisation. In training it is spelt out, so that its statistics are the whole batch's."""

import tensorflow as tf

from launcher.partition import sizes
from launcher.partition.graph import Node, Tensor
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import PARTIAL, WHOLE, Layout, Split, Value
from launcher.partition.rules.elementwise import channel_axis


class _Channels:
    """Arithmetic on a split tensor's channels, in float32."""

    def __init__(self, into: Partitioner, node: Node, value: Value, split: Split) -> None:
        self._into, self.axis = into, channel_axis(node, value.rank)
        self._others = [axis for axis in range(value.rank) if axis != self.axis]
        self._spread = [-1 if axis == self.axis else 1 for axis in range(value.rank)]
        self.shape = (value.shape[self.axis],)
        self.is_summed = split.axis != self.axis
        lengths = into.op("GatherV2", into.shape_of(value), self._others, 0)
        self.count = into.op("Prod", into.cast(lengths, tf.float32), 0)

    def spread(self, vector: Tensor) -> Tensor:
        return self._into.op("Reshape", vector, self._spread)

    def total(self, tensor: Tensor) -> Tensor:
        local = self._into.op("Sum", tensor, self._others)
        return self._into.all_reduce(local, self.shape) if self.is_summed else local

    def mean(self, tensor: Tensor) -> Tensor:
        return self._into.op("RealDiv", self.total(tensor), self.count)


@rule("FusedBatchNormV3")
def forward(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, op = inputs[0], into.op
    if not (split := value.split):
        return None
    channels = _Channels(into, node, value, split)
    # Layer normalisation in tf-keras has the rows as its channels, and no running statistics.
    own: Layout = WHOLE if channels.is_summed else split.at(0)
    is_training, factor = node.attr("is_training"), node.attr("exponential_avg_factor", 1)
    has_history = not is_training or factor != 1
    vectors = [
        into.to(each, own) if at < 2 or has_history else into.whole(each)
        for at, each in enumerate(inputs[1:])
    ]
    if not (is_training and channels.is_summed):
        made = into.copy(node, [value.tensor, *vectors]).outputs
    else:
        scale, offset, old_mean, old_variance = vectors
        mean = channels.mean(wide := into.cast(value.tensor, tf.float32))
        centred = op("Sub", wide, channels.spread(mean))
        variance = channels.mean(op("Square", centred))
        gain = op("Mul", scale, op("Rsqrt", op("AddV2", variance, node.attr("epsilon"))))
        result = op("AddV2", op("Mul", centred, channels.spread(gain)), channels.spread(offset))
        correction = op("RealDiv", channels.count, op("Maximum", op("Sub", channels.count, 1), 1))
        unbiased = op("Mul", variance, correction)

        def blend(new: Tensor, old: Tensor) -> Tensor:
            return op("AddV2", op("Mul", new, factor), op("Mul", old, 1 - factor)) if has_history else new

        made = [into.cast(result, value.tensor.dtype), blend(mean, old_mean), blend(unbiased, old_variance)]
        made += [mean, variance, into.constant(0, tf.float32)]
    shapes = [value.sizes, *[channels.shape] * 4, None]
    return into.shared(node, inputs, made, [split, *[own] * 4, WHOLE], shapes, False)


@rule("FusedBatchNormGradV3")
def backward(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, op = inputs[1], into.op
    if not (split := value.split):
        return None
    channels, upstream = _Channels(into, node, value, split), into.to(inputs[0], split)
    own: Layout = WHOLE if channels.is_summed else split.at(0)
    scale, mean, variance = (into.to(each, own) for each in inputs[2:5])
    sums = own
    if not (node.attr("is_training") and channels.is_summed):
        made = into.copy(node, [upstream, value.tensor, scale, mean, variance, into.whole(inputs[5])]).outputs
        sums = PARTIAL if channels.is_summed else own
    else:
        # The statistics are computed again, since a device's kernel may have kept them in a form of its own.
        wide, upstream = into.cast(value.tensor, tf.float32), into.cast(upstream, tf.float32)
        if not _is_spelt_out(inputs[3].tensor):
            mean = channels.mean(wide)
            variance = channels.mean(op("Square", op("Sub", wide, channels.spread(mean))))
        inverse = op("Rsqrt", op("AddV2", variance, node.attr("epsilon")))
        normal = op("Mul", op("Sub", wide, channels.spread(mean)), channels.spread(inverse))
        of_offset, of_scale = channels.total(upstream), channels.total(op("Mul", upstream, normal))
        shift, slope = (
            channels.spread(op("RealDiv", each, channels.count)) for each in (of_offset, of_scale)
        )
        centred = op("Sub", op("Sub", upstream, shift), op("Mul", normal, slope))
        result = op("Mul", centred, channels.spread(op("Mul", scale, inverse)))
        made = [into.cast(result, value.tensor.dtype), of_scale, of_offset]
        made += [into.constant([], tf.float32)] * 2
    reserved = (sizes.of_shape(each.shape) for each in node.outputs[3:])
    shapes = [value.sizes, channels.shape, channels.shape, *reserved]
    return into.shared(node, inputs, made, [split, sums, sums, WHOLE, WHOLE], shapes, False)


def _is_spelt_out(mean: Tensor) -> bool:
    while mean.node.kind == "Identity":
        mean = mean.node.inputs[0]
    return mean.node.kind == "RealDiv"
