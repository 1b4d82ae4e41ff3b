"""`all_reduce` in a replica context, as in `BatchNormalization(synchronized=True)`, spans the workers."""

from typing import Any

import tensorflow as tf

from launcher.task.hooks import Function
from launcher.task.keras.step.shared import SharedStep, weighted


def install(step: SharedStep) -> None:
    @step.around(tf.distribute.ReplicaContext, "all_reduce")
    def all_reduce(original: Function, context: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        return tf.nest.map_structure(
            lambda each: over_workers(each, step.share if is_mean else step.presence), value
        )

    def over_workers(tensor: Any, weight: Any) -> Any:
        if tf.is_tensor(tensor) and not step.is_local(tensor):
            return tensor

        def backward(upstream: Any) -> Any:
            # The gradients already carry their workers' shares.
            return weighted(step.messages.sum([tf.convert_to_tensor(upstream)])[0], weight)

        def forward(own: Any) -> tuple[Any, Function]:
            return step.messages.sum([weighted(own, weight)])[0], backward

        return tf.custom_gradient(forward)(tf.convert_to_tensor(tensor))
