"""TensorFlow's private names for reading a `tf.data` pipeline, and for building its stages anew."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import (
    batch_op,
    dataset_ops,
    map_op,
    prefetch_op,
    repeat_op,
    shard_op,
    shuffle_op,
    skip_op,
    take_op,
    zip_op,
)
from tensorflow.python.data.util import structure

from launcher.internals import hooks, table

_GENERATOR = "_launch_seed_generator"
_PLAIN_STAGES = (  # One that is not known here by its class's name only makes resuming slower.
    *("Map", "FlatMap", "Interleave", "Batch", "PaddedBatch", "Shuffle", "Prefetch", "Options", "Zip"),
    *("Take", "Skip", "TensorSlice", "Tensor", "Range", "TFRecord", "TextLine", "AssertCardinality"),
)
_SEES_SCRIPT = re.compile("PyFunc|GeneratorDataset|Variable|Resource|Iterator|Queue")
_HAS_STATE = re.compile("PyFunc|Generator|Assign|Rng|Insert|Resource(?!Gather)")


def share_seed_generators() -> None:
    """Keeps the resource in which each shuffle counts its epochs, so that a copy can go on from it."""

    @table.SHUFFLE_OP.around
    def shuffle(original: hooks.Function, *args: Any, **kwargs: Any) -> Any:
        if not (tf.executing_eagerly() and "seed_generator" in kwargs):
            return original(*args, **kwargs)
        with tf.device("/device:CPU:0"):
            generator, _ = tf.raw_ops.AnonymousSeedGenerator(
                seed=kwargs["seed"], seed2=kwargs["seed2"], reshuffle=kwargs["reshuffle_each_iteration"]
            )
        made = original(*args, **kwargs | {"seed_generator": generator})
        setattr(made, _GENERATOR, generator)
        return made


def inputs(stage: Any) -> list[Any]:
    return list(stage._inputs())


def stages(dataset: Any, is_end: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Depth first, and not past an end. There is no recursion: a loop can concatenate thousands of parts."""
    stack = [dataset]
    while stack:
        if not is_end(stage := stack.pop()):
            yield stage
            stack += reversed(inputs(stage))


def tensors(stage: Any) -> list[Any]:
    """A stage's data and settings, and the tensors that its functions have captured."""
    own = tf.nest.flatten([each for each in vars(stage).values() if isinstance(each, tf.Tensor | list)])
    captured = [each for function in stage._functions() for each in function.function.captured_inputs]
    found = (each for each in (*own, *captured) if isinstance(each, tf.Tensor))
    return [each for each in found if each.dtype not in (tf.variant, tf.resource)]


def op_kinds(stage: Any) -> list[str]:
    """The types of the ops in a stage's functions, and in the functions that those call."""
    graphs = [each.function.graph for each in stage._functions()]
    inner = (function.cached_definition for graph in graphs for function in graph._functions.values())
    own = [op.type for graph in graphs for op in graph.get_operations()]
    return own + sorted(node.op for each in inner for node in each.node_def)


def constants(stage: Any) -> list[bytes]:
    """The numbers that are written into a stage's functions, such as the strength of an augmentation."""
    ops = (op for each in stage._functions() for op in each.function.graph.get_operations())
    numeric = (op for op in ops if op.type == "Const" and op.outputs[0].dtype.is_numeric)
    return [op.get_attr("value").SerializeToString() for op in numeric]


def starts_afresh(dataset: Any) -> bool:
    """Whether a pass over it after the first leaves nothing behind but a count in each shuffle."""
    return all(
        _kind(each) in _PLAIN_STAGES
        and not (any(map(_HAS_STATE.search, op_kinds(each))) or _captures_datasets(each))
        for each in stages(dataset, is_end=lambda stage: _kind(stage) == "Cache")
    )


def _kind(stage: Any) -> str:
    return type(stage).__name__.strip("_").removeprefix("Parallel").partition("Dataset")[0]


def is_self_contained(dataset: Any) -> bool:
    """Whether it neither waits for the script nor sees what the script changes."""
    return not any(
        _captures_datasets(each) or any(map(_SEES_SCRIPT.search, op_kinds(each))) for each in stages(dataset)
    )


def _captures_datasets(stage: Any) -> bool:
    captured = (each for function in stage._functions() for each in function.function.captured_inputs)
    return any(each.dtype == tf.variant for each in captured)


def has_shard(dataset: Any) -> bool:
    return any(type(each) is shard_op._ShardDataset for each in stages(dataset))


def is_zip(stage: Any) -> bool:
    return type(stage) is zip_op._ZipDataset


def map_function(stage: Any) -> Any:
    """The concrete function of a map, on flat tensors. None for any other stage."""
    return (
        stage._map_func.function if type(stage) in (map_op._MapDataset, map_op._ParallelMapDataset) else None
    )


def mapped(like: Any, dataset: Any, function: str, captures: Sequence[Any], specs: Sequence[Any]) -> Any:
    """A map by a registered function, as parallel as the stage that it is `like`."""
    given = {"input_dataset": dataset._variant_tensor, "other_arguments": captures, "f": function}
    given |= {"preserve_cardinality": True, **_types(specs)}
    if type(like) is map_op._MapDataset:
        return _from_variant(tf.raw_ops.MapDataset(**given), specs)
    given |= {"num_parallel_calls": like._num_parallel_calls, "deterministic": like._deterministic}
    return _from_variant(tf.raw_ops.ParallelMapDatasetV2(**given), specs)


def is_batch(stage: Any) -> bool:
    return type(stage) in (batch_op._BatchDataset, batch_op._ParallelBatchDataset)


def batched(like: Any, dataset: Any) -> Any:
    return dataset.batch(like._batch_size, like._drop_remainder)


def reordered(like: Any, dataset: Any) -> Any:
    """The stage `like`, on another input. None for a shuffle made before `share_seed_generators`."""
    kind = type(like)
    if kind is shuffle_op._ShuffleDataset and hasattr(like._variant_tensor, _GENERATOR):
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=dataset._variant_tensor,
            buffer_size=like._buffer_size,
            seed=like._seed,
            seed2=like._seed2,
            seed_generator=getattr(like._variant_tensor, _GENERATOR),
            reshuffle_each_iteration=like._reshuffle_each_iteration,
            **_types(specs := flat_specs(dataset)),
        )
        return _from_variant(variant, specs)
    if kind is prefetch_op._PrefetchDataset:
        return dataset.prefetch(like._buffer_size)
    if kind is dataset_ops._OptionsDataset:
        return dataset.with_options(like.options())
    counted = {repeat_op._RepeatDataset: "repeat", take_op._TakeDataset: "take", skip_op._SkipDataset: "skip"}
    return getattr(dataset, counted[kind])(like._count) if kind in counted else None


def is_reordering(stage: Any) -> bool:
    """Whether it picks and orders elements without looking at them."""
    kinds = (prefetch_op._PrefetchDataset, dataset_ops._OptionsDataset, repeat_op._RepeatDataset)
    return type(stage) in (*kinds, take_op._TakeDataset, skip_op._SkipDataset, shuffle_op._ShuffleDataset)


def flat_specs(dataset: Any) -> list[Any]:
    """The specs of an element's flat tensors. A sparse or ragged tensor is one variant."""
    return list(structure.get_flat_tensor_specs(dataset.element_spec))


def flattened(dataset: Any) -> Any:
    return _from_variant(dataset._variant_tensor, flat_specs(dataset))


def element(spec: Any, tensors: Sequence[Any]) -> Any:
    return structure.from_compatible_tensor_list(spec, tensors)


def _from_variant(variant: Any, specs: Sequence[Any]) -> Any:
    return tf.data.experimental.from_variant(variant, tuple(specs))


def _types(specs: Sequence[Any]) -> dict[str, Any]:
    return {"output_types": [each.dtype for each in specs], "output_shapes": [each.shape for each in specs]}
