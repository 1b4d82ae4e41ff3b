"""What the hooks of one step have in common: the worker's weight, and the ways to combine values."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.task import hooks
from launcher.task.hooks import Function
from launcher.task.keras import batches
from launcher.task.keras.step.dependence import Dependence
from launcher.task.keras.step.messages import Messages
from launcher.task.keras.step.reductions import NotLinearError, Reductions
from launcher.task.workers.group import Group

_NOT_LINEAR = (
    "a loss that the model computes by itself is neither a sum nor a mean over the batch's rows. Each worker "
    "computes it for its own rows, so the result may differ from one process's. A keras.losses.Loss is exact"
)
_UNREAD = (
    "with run_eagerly or a fixed batch size, a loss that the model computes by itself is taken to be a mean "
    "over the batch's rows. If it is a sum, the result differs from one process's"
)


class Weights(NamedTuple):
    share: Any  # of the batch's rows
    presence: Any  # 1, or 0 for a worker that has no rows and only goes through the motions


class SharedStep:
    def __init__(
        self,
        group: Group,
        label: str,
        weights: Weights,
        rows: Any,
        is_readable: bool,
        warn: Callable[[str], None],
    ) -> None:
        """`is_readable`: this is a graph, in which the number of rows is unknown."""
        self.group, self.warn = group, warn
        self.share, self.presence = weights
        self.messages = Messages(group, label, self._declare_common)
        self.rows = batches.tensors(rows)
        self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.before_sending: list[Callable[[], None]] = []
        self._dependence = Dependence(self.graph, self.rows) if self.graph else None
        self._known_means: set[str] = set()
        self._reductions = Reductions(self.is_local, self._known_means) if is_readable else None
        self._thread = threading.get_ident()
        self._is_aside = False
        self._gathered: dict[int, tuple[Any, Any]] = {}

    @property
    def is_watching(self) -> bool:
        # A variable's initialiser runs eagerly in the middle of a trace.
        is_ours = threading.get_ident() == self._thread and not (self.graph and tf.executing_eagerly())
        return is_ours and not self._is_aside

    @property
    def is_at_top(self) -> bool:
        """Not in the body of a loop or a condition, whose tensors cannot wait for the step's message."""
        return self.graph is (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())

    def around(self, owner: object, name: str) -> Callable[[Function], Function]:
        """As `hooks.around`, for the calls that are part of this step."""

        def install(wrapper: Function) -> Function:
            @hooks.around(owner, name)
            def if_watching(original: Function, *args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs) if self.is_watching else original(*args, **kwargs)

            return wrapper

        return install

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that every worker does alike, on the same values."""
        was_aside, self._is_aside = self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = was_aside

    def settle(self) -> None:
        """Send what is queued, so that variables hold the whole batch's results."""
        if self.is_at_top:
            for prepare in self.before_sending:
                prepare()
            with self.aside():
                self.messages.send()

    def is_local(self, value: Any) -> bool:
        tensors = filter(tf.is_tensor, tf.nest.flatten(value, expand_composites=True))
        return any(self._dependence.is_local(tensor) if self._dependence else True for tensor in tensors)

    def has_rows(self, tensor: Any) -> bool:
        return not tensor.shape.is_fully_defined() if self._reductions else bool(tensor.shape.rank)

    def declare_mean(self, loss: Any) -> Any:
        if self.graph:
            self._known_means.add(loss.name)
        return loss

    def excess(self, total: Any, is_plain: bool = False) -> list[tuple[Any, Any]]:
        """The sums over rows in `total`, each with the weight that it needs beyond the worker's share.

        `is_plain`: it is known to be a mean, if the graph cannot tell.
        """
        if not self.is_local(total):
            return []
        if not (self._reductions and self.is_at_top):
            if not is_plain:
                self.warn(_UNREAD)
            return []
        try:
            sums = self._reductions.sums(total)
        except NotLinearError:
            self.warn(_NOT_LINEAR)
            return []
        floats = [each for each in sums if each.dtype.is_floating]
        slopes = [1.0 if each is total else tf.gradients(total, each)[0] for each in floats]
        return [
            (each, tf.stop_gradient(slope * tf.cast(self.presence - self.share, each.dtype)))
            for each, slope in zip(floats, slopes, strict=True)
            if slope is not None
        ]

    def part(self, total: Any) -> Any:
        """This worker's part of a value that is reduced over the rows: the parts add up to the whole's."""
        total = total if total.dtype.is_floating else tf.cast(total, tf.float32)
        extra = (tf.reduce_sum(each * weight) for each, weight in self.excess(total, is_plain=True))
        return functools.reduce(lambda a, b: a + tf.cast(b, a.dtype), extra, weighted(total, self.share))

    def whole(self, values: Any) -> Any:
        """The whole batch's values for this worker's, with their masks. Gradients flow to its own rows."""
        flat = tf.nest.flatten(values)
        dense = [each for each in flat if tf.is_tensor(each) and self.is_local(each)]
        dense += [mask for each in dense if (mask := mask_of(each)) is not None]
        new = list({id(each): each for each in dense if id(each) not in self._gathered}.values())
        if not all(isinstance(each, tf.Tensor) and each.dtype != tf.string for each in new):
            self.warn(
                "a custom loss or metric gets ragged, sparse or text values. Each worker computes it for its "
                "own rows, so the result may differ from one process's"
            )
            return None
        with_rows = [each for each in new if self.has_rows(each)]
        reduced = [each for each in new if not self.has_rows(each)]
        sums = self.messages.sum([self.part(each) for each in reduced])
        wholes = [*self._gather(with_rows), *map(tf.cast, sums, (each.dtype for each in reduced))]
        found = {id(own): (own, whole) for own, whole in zip([*with_rows, *reduced], wholes, strict=True)}
        if self.is_at_top:
            self._gathered |= found
        found |= self._gathered
        for own, whole in found.values():
            if (mask := mask_of(own)) is not None and id(mask) in found:
                whole._keras_mask = found[id(mask)][1]
        return tf.nest.pack_sequence_as(values, [found.get(id(each), (each, each))[1] for each in flat])

    def padded(self, tensors: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Each among zeros for the other workers' rows, so that a sum concatenates them; and its offset."""
        if not tensors:
            return []
        counts = tf.stack([tf.shape(each)[0] for each in tensors]) * tf.cast(self.presence, tf.int32)
        own_row = tf.one_hot(self.group.rank, self.group.size, dtype=tf.int32)[:, None]
        (table,) = self.messages.sum([own_row * counts])
        befores, afters = (
            tf.reduce_sum(rows, 0) for rows in (table[: self.group.rank], table[self.group.rank + 1 :])
        )
        return [
            (
                tf.pad(each[: counts[at]], [[befores[at], afters[at]], *[[0, 0]] * (each.shape.rank - 1)]),
                befores[at],
            )
            for at, each in enumerate(tensors)
        ]

    def _declare_common(self, tensor: Any) -> None:
        if self._dependence and self.is_at_top:
            self._dependence.declare_common(tensor)

    def _gather(self, tensors: list[Any]) -> list[Any]:
        padded = self.padded([tf.stop_gradient(each) for each in tensors])
        sums = self.messages.sum([spread for spread, _ in padded])
        wholes = []
        for own, total, (_, offset) in zip(tensors, sums, padded, strict=True):
            total = tf.ensure_shape(total, [None, *own.shape[1:]])
            whole = self._with_gradient(own, total, offset) if own.dtype.is_floating else total
            self._declare_common(whole)
            wholes.append(whole)
        return wholes

    def _with_gradient(self, own: Any, total: Any, offset: Any) -> Any:
        def backward(upstream: Any) -> Any:
            count = tf.shape(own)[0]
            rows = tf.pad(upstream, [[0, count], *[[0, 0]] * (own.shape.rank - 1)])[offset : offset + count]
            return weighted(tf.ensure_shape(rows, own.shape), tf.math.divide_no_nan(1.0, self.share))

        return tf.custom_gradient(lambda _: (tf.identity(total), backward))(own)


def weighted(tensor: Any, weight: Any) -> Any:
    return tensor * tf.cast(weight, tensor.dtype)


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)
