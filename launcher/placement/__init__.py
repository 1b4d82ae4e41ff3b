"""Finding where each part of a model should run. It needs no TensorFlow; task/placing/ applies it."""
