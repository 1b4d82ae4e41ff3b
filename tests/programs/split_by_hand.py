"""Layers under tf.device, which leaves their weights, gradients and optimiser on the coordinator. Needs local x3."""
import json
import os
import keras
import numpy as np
import tensorflow as tf

tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(json.loads(os.environ["TF_CONFIG"])["cluster"]))
keras.utils.set_random_seed(0)


class Block(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.norm = keras.layers.MultiHeadAttention(2, 16), keras.layers.LayerNormalization()
        self.up, self.down = keras.layers.Dense(1024, "gelu"), keras.layers.Dense(64)

    def call(self, x):
        x = x + self.attention(x, x, use_causal_mask=True)
        return x + self.down(self.up(self.norm(x)))


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Embedding(50, 64), Block(name="block0"), Block(name="block1"), keras.layers.Dense(50)]

    def call(self, x):
        for task, part in zip([0, 1, 1, 1], self.parts):
            with tf.device(f"/job:local/task:{task}"):
                x = part(x)
        return x


ids = np.random.randint(50, size=(16, 17)).astype("int32")
model, optimizer = Model(), keras.optimizers.Adam()
model(ids[:, :-1])
optimizer.build(model.trainable_variables)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


losses = [float(step(ids[:, :-1], ids[:, 1:])) for _ in range(20)]
print(json.dumps([losses[-1], [part.weights[0].value.device for part in model.parts]]))
