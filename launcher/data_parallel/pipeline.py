"""A `tf.data` pipeline in two parts: the lead reads raw batches, and each worker prepares its own rows."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher import partition
from launcher.data_parallel import row_maps
from launcher.data_parallel.program import Executable, Loaded, Place, Program
from launcher.data_parallel.step import serialised
from launcher.internals import datasets
from launcher.internals import tensorflow as internals
from launcher.partition import reading, writing
from launcher.partition.graph import UnsupportedError
from launcher.partition.layouts import WHOLE, Split
from launcher.records.op_names import MOVED_MAP

_DRAWS_A_BATCH = 1 << 36
_numbers = itertools.count()


class Recipe(NamedTuple):
    """The functions that turn a worker's raw rows into its rows of a batch."""

    library: list[bytes]  # the function of one row, last
    constants: list[Any]
    specs: list[Any]  # of its results
    batch_maps: list[tuple[Program, list[Any]]]  # each with its constants


class Prepared(NamedTuple):
    tensors: list[Any]
    span: tuple[float, float] = 0, 0  # when the preparing began and ended


class Preparer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._function = recipe, Loaded(recipe.library)
        with tf.device("/device:CPU:0"):
            self._constants = list(map(tf.constant, recipe.constants))
            self._maps = [(Executable(each), list(map(tf.constant, own))) for each, own in recipe.batch_maps]

    def __call__(self, raw: Sequence[Any], place: Place, serial: int) -> Prepared:
        """Prepares one worker's rows. `serial` numbers the batch, so that each has its own random numbers."""
        began, tensors = time.perf_counter(), self.map_rows(raw)
        with tf.device("/device:CPU:0"):
            for executable, constants in self._maps:
                first_draw = serial * _DRAWS_A_BATCH % 2**63
                executable.draws = tf.constant(np.full(executable.program.draws, first_draw))
                tensors = executable(place, [*tensors, *constants])
        return Prepared(tensors, (began, time.perf_counter()))

    def map_rows(self, raw: Sequence[Any]) -> list[Any]:
        with tf.device("/device:CPU:0"):
            made: list[Any] = tf.raw_ops.MapDefun(
                arguments=[tf.convert_to_tensor(each) for each in raw],
                captured_inputs=self._constants,
                output_types=[each.dtype for each in self.recipe.specs],
                output_shapes=[each.shape for each in self.recipe.specs],
                f=self._function.name,
            )
        return made


class _Batches(NamedTuple):
    dataset: Any  # of raw batches
    rows: row_maps.Rows
    specs: list[Any]  # of a row, before the maps of whole batches
    maps: list[tuple[Any, Program]]  # each map of whole batches: as traced, and for one worker's rows


class Pipeline:
    def __init__(self, original: Any, batches: _Batches) -> None:
        self.original, self.raw, self._batches = original, batches.dataset, batches
        rows, function = batches.rows, batches.rows.function()
        constants = [rows.constants[each].numpy() for each in function.arguments[len(rows.arguments) :]]
        maps = [
            (program, [each.numpy() for each in traced.captured_inputs]) for traced, program in batches.maps
        ]
        library = serialised(writing.write(function, f"shared_rows_{next(_numbers)}", scope=MOVED_MAP))
        self.preparer = Preparer(Recipe(library, constants, batches.specs, maps))

    def whole(self, raw: Sequence[Any]) -> Any:
        """The element that the original dataset would give for this raw batch."""
        tensors = self.preparer.map_rows(raw)
        for traced, _ in self._batches.maps:
            tensors = internals.call_as_traced(traced, [*tensors, *traced.captured_inputs])
        return self.element(tensors)

    def element(self, tensors: Sequence[Any]) -> Any:
        return datasets.element(self.original.element_spec, tensors)


def split(dataset: Any) -> Pipeline | None:
    """The dataset as a Pipeline, or None if none of its work can leave the lead."""
    try:
        with tf.device("/device:CPU:0"):
            batches = _batches(dataset)
    except (UnsupportedError, RecursionError):
        return None
    is_dense = all(isinstance(each, tf.TensorSpec) for each in tf.nest.flatten(dataset.element_spec))
    return Pipeline(dataset, batches) if batches and is_dense else None


def _batches(stage: Any) -> _Batches | None:
    sources = datasets.inputs(stage)
    if traced := datasets.map_function(stage):
        found = _batches(*sources)
        program = found and _for_own_rows(traced)
        return found._replace(maps=[*found.maps, (traced, program)]) if found and program else None
    if datasets.is_reordering(stage):
        found = _batches(*sources)
        dataset = datasets.reordered(stage, found.dataset) if found else None
        return found._replace(dataset=dataset) if found and dataset is not None else None
    if not (datasets.is_batch(stage) and (rows := row_maps.of(*sources)) and rows.has_work):
        return None
    specs, raw = datasets.flat_specs(*sources), rows.dataset.element_spec
    has_resources = any(each.dtype in (tf.resource, tf.variant) for each in rows.function().arguments)
    if has_resources or not row_maps.are_fixed(specs) or any(each.dtype == tf.string for each in specs):
        return None
    # After a crop, say, sending the raw rows would cost more than moving the map saves.
    if _size(raw) > 2 * _size(specs):
        return None
    return _Batches(datasets.batched(stage, rows.dataset), rows, specs, [])


def _for_own_rows(traced: Any) -> Program | None:
    """A map of whole batches as a program for one worker's rows. None if rows depend on each other."""
    function = reading.read(traced.graph)
    count = len(function.arguments) - len(traced.captured_inputs)
    tensors = [*function.arguments, *function.outputs]
    if any(map(row_maps.stays_on_lead, function.nodes())) or not all(each.is_numeric for each in tensors):
        return None
    layouts = [Split(0) if at < count else WHOLE for at in range(len(function.arguments))]
    if not (made := partition.row_wise(function, layouts, entropy=int.from_bytes(os.urandom(8)))):
        return None
    name = f"shared_batches_{next(_numbers)}"
    library = serialised(writing.write(made.function, name, scope=MOVED_MAP))
    dtypes = [each.dtype.as_datatype_enum for each in function.arguments]
    return Program(name, library, [], dtypes, len(function.outputs), made.draws, False)


def _size(specs: Sequence[Any]) -> int:
    """The bytes of an element with these specs, not counting strings."""
    return sum(each.shape.num_elements() * each.dtype.size for each in specs if each.dtype != tf.string)
