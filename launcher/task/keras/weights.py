"""Keeping a model's variables the same on all workers."""

from typing import Any

import tensorflow as tf

from launcher.task.keras import batches
from launcher.task.keras.flavours import Flavour
from launcher.task.workers.group import Group


class Weights:
    """A model's weights, its optimisers' state and its metrics."""

    def __init__(self, group: Group, flavour: Flavour, model: Any) -> None:
        self._group, self._flavour, self._model = group, flavour, model

    def fingerprint(self) -> int:
        return batches.fingerprint(list(self._variables().values()))

    def of_model(self) -> int:
        """The fingerprint of what predictions depend on."""
        return batches.fingerprint([each for (owner, _), each in self._variables().items() if not owner])

    def level(self) -> None:
        """Give every worker the lead's values, sending only those that differ."""
        group, model = self._group, self._model
        optimizer: Any = getattr(model, "optimizer", None)
        is_built = bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))
        if group.table([is_built])[0, 0] and not is_built:  # The lead has restored a backup.
            optimizer.build(model.trainable_variables)
        variables = self._variables()
        marks = group.collect(
            {key: (tuple(each.shape), batches.fingerprint(each)) for key, each in variables.items()}
        )
        for name, theirs in zip(group.names, marks, strict=True):
            if _shapes(theirs) != _shapes(marks[0]):
                raise ValueError(
                    f"{name} has built another model than {group.names[0]}: their weights have other shapes. "
                    "Every worker must build the same model"
                )
        stale = [key for key in marks[0] if any(key in each and each[key] != marks[0][key] for each in marks)]
        if stale:
            values = group.leads({key: variables[key].numpy() for key in stale if group.is_lead})
            for key, value in values.items():
                if key in variables and not group.is_lead:
                    variables[key].assign(value)

    def _variables(self) -> dict[tuple[str, int], Any]:
        flavour, model = self._flavour, self._model
        owners = {"": model.weights if model.built else []}
        owners["metrics"] = [each for metric in model.metrics for each in metric.variables]
        for name, value in vars(model).items():
            if isinstance(value, flavour.optimizers):
                owners[name] = flavour.variables_of(value)
        return {
            (owner, index): variable
            for owner, variables in owners.items()
            for index, each in enumerate(variables)
            if isinstance(variable := flavour.tf_variable(each), tf.Variable)
        }


def _shapes(marks: dict[tuple[str, int], tuple[tuple[int, ...], int]]) -> list[tuple[int, ...]]:
    return [shape for (owner, _), (shape, _) in marks.items() if not owner]
