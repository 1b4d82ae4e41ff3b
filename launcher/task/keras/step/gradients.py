"""Gradients are summed as they leave the tape, so that all that follows sees the whole batch's."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.task.hooks import Function, overriders
from launcher.task.keras.flavours import Flavour
from launcher.task.keras.step.messages import LARGE
from launcher.task.keras.step.shared import SharedStep, weighted

_INDEX_BASE = 1 << 20  # An index travels as two floats, in the same message as everything else.


def install(step: SharedStep, flavour: Flavour, model: Any) -> None:
    # Keras's own step does nothing after the update but count metrics, which can then share its message.
    can_wait = flavour.is_own(model.train_step) and flavour.is_own(model.compute_metrics)
    summed: set[int] = set()

    @step.around(tf.GradientTape, "gradient")
    def gradient(
        original: Function,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        is_plain = flavour.is_own(model.train_step) and flavour.is_own(model.compute_loss)
        targets, seeds = _seeded(step, target, output_gradients, is_plain and not _has_row_losses(model))
        gradients = original(tape, targets, sources, seeds, *rest, **options)
        flat, sources = tf.nest.flatten(gradients), tf.nest.flatten(sources)
        of_variables = [at for at, source in enumerate(sources) if hasattr(source, "assign")]
        if can_wait or not of_variables:
            return gradients
        summed.update(id(sources[at]) for at in of_variables)
        for at, total in zip(of_variables, _sum_now(step, [flat[at] for at in of_variables]), strict=True):
            flat[at] = total
        return tf.nest.pack_sequence_as(gradients, flat)

    def apply_gradients(original: Function, optimizer: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, variables = map(list, zip(*pairs, strict=True))

        def update(gradients: list[Any]) -> Any:
            with step.aside():
                return original(optimizer, list(zip(gradients, variables, strict=True)), *args, **kwargs)

        if can_wait and step.is_at_top:
            _sum_later(step, gradients, update)
            return None
        return update(not_from_a_tape(gradients))

    def apply(original: Function, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        grads = not_from_a_tape(list(grads))
        with step.aside():
            return original(optimizer, grads, *args, **kwargs)

    def not_from_a_tape(gradients: list[Any]) -> list[Any]:
        """Those of `tf.gradients`, say. Their loss is out of sight, and taken to be a mean."""
        if summed or not step.is_local(gradients):
            return gradients
        return _sum_now(step, [_scaled(each, step.share) for each in gradients])

    for name, wrapper in (("apply_gradients", apply_gradients), ("apply", apply)):
        for owner in overriders(flavour.optimizers, name):
            step.around(owner, name)(wrapper)


def _has_row_losses(model: Any) -> bool:
    return bool(model.losses) and any(
        getattr(layer, "_losses", None) or getattr(layer, "_eager_losses", None)
        for layer in model._flatten_layers()
    )


def _seeded(step: SharedStep, target: Any, given: Any, is_plain: bool) -> tuple[list[Any], list[Any]]:
    """Targets and their seeds, such that a plain sum of the workers' gradients is right."""
    targets: list[Any] = []
    seeds: list[Any] = []
    flat = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
    for each, seed in zip(flat, [None] * len(flat) if given is None else tf.nest.flatten(given), strict=True):
        seed = tf.ones_like(each) if seed is None else seed
        if step.has_rows(each):  # The tape adds them up.
            pairs = [(each, weighted(seed, step.presence))]
        else:
            pairs = [(each, weighted(seed, step.share)), *step.excess(each, is_plain)]
        for tensor, weight in pairs:
            if known := [at for at, other in enumerate(targets) if other is tensor]:
                seeds[known[0]] += weight
            else:
                targets.append(tensor)
                seeds.append(weight)
    return targets, seeds


def _scaled(gradient: Any, weight: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(weighted(gradient.values, weight), gradient.indices, gradient.dense_shape)
    return None if gradient is None else weighted(gradient, weight)


def _sum_now(step: SharedStep, gradients: list[Any]) -> list[Any]:
    tensors = _to_tensors(step, gradients)
    return _from_sums(gradients, step.messages.sum(tensors))


def _sum_later(step: SharedStep, gradients: list[Any], deliver: Callable[[list[Any]], object]) -> None:
    rebuild = functools.partial(_from_sums, gradients)
    step.messages.add(_to_tensors(step, gradients), lambda sums: deliver(rebuild(sums)))


def _to_tensors(step: SharedStep, gradients: list[Any]) -> list[Any]:
    """An embedding's slices are put end to end, not added: Keras squares and clips them one by one."""
    slices = [each for each in gradients if isinstance(each, tf.IndexedSlices)]
    digits = [tf.stack([each.indices // _INDEX_BASE, each.indices % _INDEX_BASE], 1) for each in slices]
    padded = step.padded([*(each.values for each in slices), *(tf.cast(each, tf.float32) for each in digits)])
    dense = [each for each in gradients if each is not None and not isinstance(each, tf.IndexedSlices)]
    if step.group.gradient_type == tf.bfloat16:
        dense = [
            tf.cast(each, tf.bfloat16) if (each.shape.num_elements() or 0) >= LARGE else each
            for each in dense
        ]
    # Last layers first, as the backward pass makes them.
    return [*dense[::-1], *(spread for spread, _ in padded)]


def _from_sums(gradients: list[Any], sums: list[Any]) -> list[Any]:
    count = sum(isinstance(each, tf.IndexedSlices) for each in gradients)
    first = len(sums) - 2 * count
    dense, slices = sums[:first], zip(sums[first : first + count], sums[first + count :], strict=True)
    totals = []
    for gradient in gradients:
        if isinstance(gradient, tf.IndexedSlices):
            values, digits = next(slices)
            digits = tf.cast(tf.reshape(digits, [-1, 2]), gradient.indices.dtype)
            values = tf.ensure_shape(values, [None, *gradient.values.shape[1:]])
            totals.append(
                tf.IndexedSlices(values, digits[:, 0] * _INDEX_BASE + digits[:, 1], gradient.dense_shape)
            )
        else:
            totals.append(None if gradient is None else tf.cast(dense.pop(), gradient.dtype))
    return totals
