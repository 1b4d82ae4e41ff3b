"""Convolution, pooling, resizing and other ops on a batch of images, which is always their first axis."""

from launcher.partition import sizes
from launcher.partition.graph import Node
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.labels import Axes, Labels, labelled
from launcher.partition.layouts import Split, UnknownError, Value

# For each input and then each output: `b` has the batch, `s` is a shape that has it, and `-` has none.
_FAMILIES = {
    "b:b": """
        AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D LRN Conv2D Conv3D DepthwiseConv2dNative Dilation2D
        ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
        ScaleAndTranslate ExtractImagePatches ExtractVolumePatches DepthToSpace SpaceToDepth
    """,
    "bb:b": "ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad",
    "bbb:b": """
        MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad LRNGrad
    """,
    "sb:b": "AvgPoolGrad AvgPool3DGrad",
    "s-b:b": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "b-b:-": """
        Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter
        Dilation2DBackpropFilter
    """,
    "b-b:b": "Dilation2DBackpropInput",
}


def _register(pattern: str, kinds: str) -> None:
    given, made = pattern.split(":")

    @labelled(kinds)
    def by_image(node: Node, inputs: list[Value]) -> Labels:
        rank = inputs[given.index("b")].rank
        batch: Axes = ["b", *[None] * (rank - 1)]
        # Conv2DBackpropInput also takes a height and a width alone.
        shapes = {at: batch for at, each in enumerate(given) if each == "s" and _length(inputs[at]) == rank}
        kernel = [None] * len(node.outputs[0].shape or batch)
        labels = [batch if each == "b" else () for each in given]
        return Labels(labels, [batch if made == "b" else kernel], shapes=shapes)


def _length(vector: Value) -> int:
    if not isinstance(length := vector.shape[0], int):
        raise UnknownError
    return length


for _family in _FAMILIES.items():
    _register(*_family)


@labelled("Conv")
def convolution(node: Node, inputs: list[Value]) -> Labels | None:
    labels = ["b", *[None] * (inputs[0].rank - 1)]
    return Labels([labels], [labels]) if node.attr("batch_dims", 1) else None


@labelled("RGBToHSV HSVToRGB AdjustHue AdjustSaturation AdjustContrastv2")
def by_colour(node: Node, inputs: list[Value]) -> Labels:
    every = list(range(inputs[0].rank))
    return Labels([every], [every], unsplit=every[-3 if "Contrast" in node.kind else -1 :])


@labelled("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(node: Node, inputs: list[Value]) -> Labels:
    return Labels([["b", None, None, "c"], "b"], [["b", None, None, "c"]], broadcasts=True, unsplit="c")


@rule("SpaceToBatchND BatchToSpaceND")
def dilate(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """A dilated convolution runs on as many copies of the batch as its block has cells."""
    split, cells = inputs[0].split, sizes.product(inputs[1].ints)
    if not (split and split.axis == 0 and split.outer):
        return None
    outer = sizes.static(
        split.outer * cells if node.kind == "SpaceToBatchND" else sizes.quotient(split.outer, cells)
    )
    if not outer:
        return None
    layout = Split(0, outer, split.inner)
    made = into.copy(node, [inputs[0].tensor, *map(into.whole, inputs[1:])]).outputs
    shape = (into.length(layout), *(sizes.fresh() for _ in inputs[0].shape[1:]))
    return into.shared(node, inputs, made, [layout], [shape])
