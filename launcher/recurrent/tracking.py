"""Keras 3 does not see a tf.Module's variables, so one inside a layer would never train."""

import sys
import traceback
from typing import Any

import tensorflow as tf

from launcher.internals import table

_is_recording = table.IS_RECORDING.get()


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def refuse_if_unseen(module: Any) -> None:
    """Raises if a calling Keras layer would not train the module. Inference is right, and passes."""
    if not ((keras := sys.modules.get("keras")) and _is_recording()):
        return
    layer_class = keras.layers.Layer
    frames = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__call__"
    )
    callers = [each for frame in frames if isinstance(each := frame.f_locals.get("self"), layer_class)]
    seen = {id(each) for layer in callers for each in (*layer.trainable_weights, *layer.trainable_variables)}
    if callers and not seen.issuperset(map(id, module.trainable_variables)):
        raise TypeError(
            f"Keras 3 does not see the variables of a launcher.recurrent.{type(module).__name__}, so it "
            f"would never train inside {callers[0].name!r}. Use launcher.layers.LSTM or GRU there, or call "
            "it outside Keras's layers. To keep a stack frozen, give it trainable=False."
        )
