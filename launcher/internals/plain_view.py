"""Inside our calls, a Keras 3 model from a strategy's scope looks like one that was made outside it.

With one replica in a process, a mirrored variable is one plain variable in a wrapper, whose reads and writes
may be all-reduces. The wrapper stays for the script's own `strategy.run`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.internals import table
from launcher.internals.keras3 import KerasAdapter, has_one_replica, in_strategy
from launcher.internals.names import Name


class _Viewing(threading.local):
    is_on = False


class PlainView:
    def __init__(self, adapter: KerasAdapter) -> None:
        self._adapter, self._viewing, self._is_installed = adapter, _Viewing(), False

    def of(self, model: Any) -> contextlib.AbstractContextManager[None]:
        is_plain = self._adapter.is_legacy or not in_strategy(model) or not has_one_replica(model)
        return contextlib.nullcontext() if is_plain else self._on()

    @contextlib.contextmanager
    def _on(self) -> Iterator[None]:
        if not self._is_installed:
            table.PLAIN_VIEW.install(self._install)
        graph = tf.compat.v1.get_default_graph()
        with contextlib.ExitStack() as stack:
            # These two leave the strategy's scope, if the call is in it.
            for name in ("_distribution_strategy_stack", "_variable_creator_stack"):
                stack.callback(setattr, graph, name, getattr(graph, name))
                setattr(graph, name, [])
            stack.callback(setattr, self._viewing, "is_on", self._viewing.is_on)
            self._viewing.is_on = True
            yield

    def leave_totals_to_lead(self, model: Any) -> None:
        """Zeroes a worker's metrics. Outside our calls they are summed, and the lead has the totals."""
        for variable in (each for metric in model.metrics for each in metric.variables):
            wrapper = vars(variable)["_value"]
            is_summed = wrapper.synchronization == tf.VariableSynchronization.ON_READ
            if is_summed and isinstance(wrapper, tf.distribute.DistributedValues):
                wrapper.values[0].assign(tf.zeros_like(wrapper.values[0]))

    def _install(self) -> None:
        self._disguise(table.KERAS_VALUE, _own_copy)
        self._disguise(table.MODEL_STRATEGY, lambda _: None)
        self._disguise(table.OPTIMIZER_STRATEGY, lambda _: tf.distribute.get_strategy())
        # A custom step may divide its loss by this, to make up for a sum that we weight by ourselves.
        replicas = tf.distribute.Strategy.num_replicas_in_sync
        count = property(
            lambda strategy: 1 if self._viewing.is_on and tf.inside_function() else replicas.fget(strategy)
        )
        table.REPLICAS_IN_SYNC.replace(count)
        self._is_installed = True

    def _disguise(self, field: Name, plain: Callable[[Any], Any]) -> None:
        viewing, name = self._viewing, field.attribute

        def get(instance: Any) -> Any:
            if name not in vars(instance):
                raise AttributeError(name)
            return plain(vars(instance)[name]) if viewing.is_on else vars(instance)[name]

        field.replace(property(get, lambda instance, value: vars(instance).update({name: value})))


def _own_copy(variable: Any) -> Any:
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable
