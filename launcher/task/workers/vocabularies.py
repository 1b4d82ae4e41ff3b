"""Checking that all copies of a script made the same tables and statistics, with which they encode rows."""

import collections
import zlib
from typing import TYPE_CHECKING, Any

from launcher.internals.hooks import Function, around
from launcher.task.tracing import lines

if TYPE_CHECKING:
    from launcher.collectives.group import Group

_made: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)  # by kind and the user's line


def install() -> None:
    import tensorflow as tf

    @around(tf.lookup.KeyValueTensorInitializer, "__init__")
    def create(
        original: Function, initializer: Any, keys: Any, values: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(initializer, keys, values, *args, **kwargs)
        if tf.executing_eagerly():
            columns = (tf.convert_to_tensor(each).numpy().tolist() for each in (keys, values))
            pairs = zip(*columns, strict=False)
            _made["lookup table", lines.here()].append(sum(zlib.crc32(repr(each).encode()) for each in pairs))


def install_for(keras: Any) -> None:
    @around(keras.layers.Normalization, "adapt")
    @around(keras.layers.Discretization, "adapt")
    def adapt(original: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        import numpy as np

        result = original(layer, *args, **kwargs)
        names = ("mean", "variance", "bin_boundaries")
        parts = [np.ravel(getattr(layer, name)) for name in names if hasattr(layer, name)]
        _made[f"adapted {type(layer).__name__}", lines.here()].append(np.concatenate(parts))
        return result


def compare(group: "Group") -> None:
    import numpy as np

    of_lead, *others = group.all_gather(dict(_made))
    for name, theirs in zip(group.names[1:], others, strict=True):
        for kind, line in sorted(of_lead.keys() & theirs.keys()):
            for one, other in zip(of_lead[kind, line], theirs[kind, line], strict=False):
                is_close = np.shape(one) == np.shape(other) and np.allclose(
                    one, other, 1e-4, 1e-6, equal_nan=True
                )
                if not (one == other if isinstance(one, int) else is_close):
                    raise ValueError(
                        f"the {kind} made at {line or 'an unknown line'} differs between {name} and the "
                        "lead, and each worker brings its own rows, so they would not mean the same. Make it "
                        "from all of the data, before sharding"
                    )
