"""A faster form of the product that takes a gradient back through a weight matrix.

Eigen copies a transposed operand element by element, which costs as much as a hundred rows do, and every
worker pays that in full. Transposing the few rows instead takes a third of the time.
"""

import tensorflow as tf

from launcher.partition.graph import ARGUMENT, Builder, Function, Node, Tensor, as_attrs

_LEAST_ELEMENTS = 1 << 16


def transpose_rows(function: Function) -> None:
    """Rewrites each `rows · Wᵀ` as `(W · rowsᵀ)ᵀ`, where that is faster."""
    for node in function.nodes():
        for called in node.functions:
            if not called.is_compiled:
                transpose_rows(called)
        is_transposed = node.kind == "MatMul" and node.attr("transpose_b") and not node.attr("transpose_a")
        if is_transposed and _pays(*node.inputs):
            _rewrite(function, node)


def _pays(rows: Tensor, weights: Tensor) -> bool:
    lengths = [*(rows.shape or [None]), *(weights.shape or [None])]
    is_weight = weights.node.kind in ("ReadVariableOp", ARGUMENT, "Identity")
    if None in lengths or rows.dtype != tf.float32 or not is_weight:
        return False
    count, _, outputs, inputs = map(int, lengths)
    return outputs * inputs >= _LEAST_ELEMENTS and count <= min(outputs, inputs)


def _rewrite(function: Function, node: Node) -> None:
    (rows, weights), (result,) = node.inputs, node.outputs
    assert rows.shape and result.shape
    builder = Builder(function)
    builder.scope = node.name
    order = builder.constant([1, 0])
    columns = builder.op("Transpose", rows, order)
    product = builder.copy(node, [weights, columns], transpose_b=False)
    order.shape, columns.shape, product.outputs[0].shape = (2,), rows.shape[::-1], result.shape[::-1]
    for at, new in enumerate(builder.made, -len(builder.made)):
        new.number = node.number + at / 8  # It keeps its place in the order.
    node.kind, node.name, node.inputs = "Transpose", f"{node.name}/result", [product.outputs[0], order]
    node.attrs = as_attrs("Transpose", {"T": tf.float32, "Tperm": tf.int32})
