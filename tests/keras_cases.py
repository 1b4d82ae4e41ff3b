"""Keras programs for one machine. `keras_cases.py OUT_DIR [CASE...]` writes what each one computes.

A case that this Keras cannot run returns the reason, as a string, and its tests skip.
With OWN_STRATEGY set, the models are made under a MultiWorkerMirroredStrategy.
"""

import contextlib
import os
import pickle
import sys
import tempfile
import warnings

import numpy as np
import tensorflow as tf

keras = tf.keras  # tf-keras under TF_USE_LEGACY_KERAS
layers = keras.layers
warnings.simplefilter("ignore")
strategy = tf.distribute.MultiWorkerMirroredStrategy() if os.environ.get("OWN_STRATEGY") else None
scope = strategy.scope if strategy else contextlib.nullcontext

ROWS, BATCH = 34, 16  # The last batch has two rows: fewer than three workers.
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 5)).astype("float32")
Y = (X @ rng.normal(size=(5, 1))).astype("float32")
CLASSES = np.digitize(Y[:, 0], [-0.5, 0.5])
WEIGHTS = rng.uniform(0.1, 3, ROWS).astype("float32")
TOKENS = (rng.integers(1, 9, (ROWS, 6)) * (np.arange(6) < rng.integers(1, 7, (ROWS, 1)))).astype("int32")
QUIET = {"epochs": 2, "shuffle": False, "verbose": 0}
CASES = {}


def case(function):
    CASES[function.__name__] = function


def dense(outputs=1, kind=None, middle=None, **options):
    inputs = keras.Input((5,))
    hidden = layers.Dense(4, "tanh", **options)(inputs)
    return (kind or keras.Model)(inputs, layers.Dense(outputs)(middle(hidden) if middle else hidden))


def regression(optimizer=None, loss="mse", metrics=("mae",), compiled=None, **options):
    with scope():
        model = dense(**options)
        optimizer = optimizer() if optimizer else keras.optimizers.SGD(0.1)
        metrics = metrics() if callable(metrics) else list(metrics)
        model.compile(optimizer, loss, metrics=metrics, **compiled or {})
    return model


def fitted(model, *data, **options):
    if isinstance(data[0], np.ndarray | dict):
        options.setdefault("batch_size", BATCH)
    return {"history": model.fit(*data, **QUIET | options).history, "weights": model.get_weights()}


@case
def arrays():
    model = regression(lambda: keras.optimizers.Adam(0.05))
    steps = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: steps.append(logs["loss"]))
    return fitted(model, X, Y, batch_size=11, validation_split=0.2, callbacks=[record]) | {
        "steps": steps,
        "evaluate": model.evaluate(X, Y, batch_size=BATCH, verbose=0),
        "predict": model.predict(X, batch_size=3, verbose=0),
    }


@case
def on_batch():
    model = regression()
    return {
        "train": [model.train_on_batch(X[:rows], Y[:rows]) for rows in (7, 7, 1)],
        "test": model.test_on_batch(X[:7], Y[:7], sample_weight=WEIGHTS[:7]),
        "predict": model.predict_on_batch(X[:7]),
        "weights": model.get_weights(),
    }


@case
def class_weights():
    with scope():
        model = dense(3)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"], weighted_metrics=["accuracy"])
    return fitted(model, X, CLASSES, class_weight={0: 1.0, 1: 5.0, 2: 0.2})


@case
def counting_metrics():
    with scope():
        model = dense(middle=layers.Activation("sigmoid"))
        model = keras.Model(model.input, layers.Activation("sigmoid")(model.output))
        metrics = [keras.metrics.TruePositives(name="tp"), keras.metrics.AUC(name="auc")]
        model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=metrics)
    result = fitted(model, X, (Y > 0).astype("float32"), sample_weight=WEIGHTS)
    return result | {"afterwards": float(metrics[0].result())}


@case
def several_outputs():
    with scope():
        inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
        hidden = layers.Dense(4, "tanh")(layers.Concatenate()([inputs["a"], inputs["b"]]))
        outputs = {name: layers.Dense(size, name=name)(hidden) for name, size in (("kind", 3), ("size", 1))}
        model = keras.Model(inputs, outputs)
        losses = {"size": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
        weights = {"size": 0.5, "kind": 2.0}
        model.compile(keras.optimizers.SGD(0.1), losses, loss_weights=weights, metrics={"size": ["mae"]})
    x = {"a": X[:, :2], "b": X[:, 2:]}
    return fitted(model, x, {"size": Y, "kind": CLASSES}) | model.predict(x, batch_size=8, verbose=0)


@case
def dataset():
    data = tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).shuffle(ROWS, seed=1).batch(BATCH)
    model = regression()
    result = fitted(model, data, validation_data=tf.data.Dataset.from_tensor_slices((X, Y)).batch(9))
    return result | {"predict": model.predict(tf.data.Dataset.from_tensor_slices(X).batch(4), verbose=0)}


@case
def one_file():
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/rows.csv", np.hstack([X, Y]), delimiter=",")
        rows = tf.data.TextLineDataset([f"{folder}/rows.csv"]).batch(BATCH)
        columns = rows.map(lambda lines: tf.stack(tf.io.decode_csv(lines, [0.0] * 6), 1))
        return fitted(regression(), columns.map(lambda batch: (batch[:, :5], batch[:, 5:])))


@case
def py_dataset():
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[index * BATCH :][:BATCH], Y[index * BATCH :][:BATCH]

    return fitted(regression(), Batches(), validation_data=Batches())


@case
def generator():
    def forever():
        while True:
            for start, stop in ((0, 9), (9, 20), (20, 33), (33, 34)):
                yield X[start:stop], Y[start:stop]

    return fitted(regression(), forever(), steps_per_epoch=3)


@case
def steps_per_execution():
    model = regression(compiled={"steps_per_execution": 2})
    return fitted(model, X, Y, batch_size=7) | {"predict": model.predict(X, batch_size=5, verbose=0)}


@case
def regularisers():
    penalties = {f"{part}_regularizer": keras.regularizers.L2(0.02) for part in ("kernel", "activity")}
    return fitted(regression(**penalties), X, Y)


@case
def added_losses():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(0.01 * tf.reduce_sum(x**2) + 0.1 * tf.reduce_mean(tf.abs(x)))
            return x

    return fitted(regression(middle=Penalty()), X, Y)


@case
def masks_and_embeddings():
    with scope():
        model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)])
        model.add(layers.Dense(9))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.05, clipnorm=0.1), loss, metrics=["accuracy"])
    return fitted(model, TOKENS, TOKENS[::-1], sample_weight=WEIGHTS[:, None] * np.ones(6, "float32"))


@case
def masked_lstm():
    with scope():
        model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(9, 3, mask_zero=True)])
        model.add(layers.LSTM(3, return_sequences=True))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=2)
        model.compile(keras.optimizers.SGD(0.5), loss)
    return fitted(model, TOKENS[:32], TOKENS[:32] % 3)


@case
def summed_loss():
    loss = keras.losses.MeanSquaredError(reduction="sum")
    return fitted(regression(lambda: keras.optimizers.SGD(0.003), loss), X, Y)


@case
def clipping():
    return fitted(regression(lambda: keras.optimizers.AdamW(0.05, global_clipnorm=0.3)), X, Y)


@case
def clipping_and_accumulation():
    if os.environ.get("TF_USE_LEGACY_KERAS"):
        return "tf-keras has no gradient_accumulation_steps"
    options = {"global_clipnorm": 0.3, "gradient_accumulation_steps": 2}
    return fitted(regression(lambda: keras.optimizers.AdamW(0.05, **options)), X, Y)


@case
def loss_and_metric_of_the_whole_batch():
    def correlation(y_true, y_pred):
        return -tf.reduce_sum(y_true * y_pred) / (tf.norm(y_true) * tf.norm(y_pred))

    class Worst(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.worst = self.add_weight(name="worst", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.worst.assign(tf.maximum(self.worst, tf.reduce_max(tf.abs(y_true - y_pred))))

        def result(self):
            return self.worst * 1

    return fitted(regression(loss=correlation, metrics=lambda: [correlation, Worst()]), X, Y)


def custom(step):
    class Custom(keras.Model):
        train_step = step

    with scope():
        model = dense(kind=Custom)
        model.tracker = keras.metrics.Mean(name="tracked")
        model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


@case
def custom_step():
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            error = self(x, training=True) - y
            loss = tf.reduce_mean(error**2) + tf.reduce_sum(tf.abs(error)) / 16
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1.5)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result(), "raw": loss, "norm": norm}

    return fitted(custom(train_step), X, Y)


@case
def custom_step_as_a_function():
    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        for weight, gradient in zip(self.weights, tape.gradient(loss, self.trainable_weights), strict=False):
            if tf.reduce_max(tf.abs(gradient)) > 0.2:
                weight.assign_sub(0.05 * gradient)
        return {"raw": loss}

    return fitted(custom(train_step), X, Y)


@case
def custom_step_with_a_fixed_batch():
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y * tf.ones([x.shape[0], 1])) ** 2)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"raw": loss}

    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH, drop_remainder=True)
    return fitted(custom(train_step), data)


@case
def subclassed():
    class Unbuilt(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(3, "relu"), layers.Dense(1)

        def call(self, x):
            return self.second(self.first(x))

    with scope():
        model = Unbuilt()
        model.compile(keras.optimizers.RMSprop(0.01), "mse")
    return fitted(model, X, Y)


@case
def eager():
    return fitted(regression(compiled={"run_eagerly": True}, kernel_regularizer="l2"), X, Y)


@case
def synchronised_batch_norm():
    with scope():
        norm = layers.BatchNormalization(momentum=0.5, synchronized=True)
    return fitted(regression(middle=norm), X, Y, batch_size=17)


@case
def deciding_callbacks():
    class StopAtBatch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    model = regression(lambda: keras.optimizers.SGD(0.4))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.05),
        keras.callbacks.EarlyStopping(patience=2, min_delta=0.05, restore_best_weights=True),
    ]
    result = fitted(model, X, Y, epochs=30, validation_split=0.2, callbacks=callbacks)
    assert 2 < len(result["history"]["loss"]) < 30
    result["stopped"] = fitted(model, X, Y, callbacks=[StopAtBatch()])
    spoilt = np.where(np.arange(ROWS)[:, None] == 20, np.nan, Y).astype("float32")
    before = int(model.optimizer.iterations.numpy())
    model.fit(X, spoilt, batch_size=8, callbacks=[keras.callbacks.TerminateOnNaN()], **QUIET)
    return result | {"steps until NaN": int(model.optimizer.iterations.numpy()) - before}


@case
def large_layer():
    """Its gradient travels by itself, and its update is compiled."""
    with scope():
        widths = (1024, 520, 1)
        model = keras.Sequential([keras.Input((5,)), *(layers.Dense(each, "tanh") for each in widths)])
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return fitted(model, X, Y)


@case
def mean_of_the_sample_weights():
    if "mean_with_sample_weight" not in keras.losses.MeanSquaredError.__doc__:
        return "this Keras has no reduction mean_with_sample_weight"
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    return fitted(regression(loss=loss), X, Y, sample_weight=WEIGHTS)


@case
def loss_scaling():
    def optimizer():
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1), dynamic_growth_steps=2)

    return fitted(regression(optimizer), X, Y)


@case
def sparse_rows():
    with scope():
        model = keras.Sequential([keras.Input((5,), sparse=True), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    data = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(np.maximum(X, 0)), Y))
    return fitted(model, data.batch(BATCH))


@case
def text_rows():
    words = np.array([" ".join(f"w{token}" for token in row if token) for row in TOKENS], object)
    with scope():
        split = layers.TextVectorization(vocabulary=[f"w{n}" for n in range(1, 9)], output_sequence_length=6)
        model = keras.Sequential([keras.Input((), dtype="string"), split, layers.Embedding(10, 3)])
        model.add(layers.GlobalAveragePooling1D())
        model.add(layers.Dense(1))
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return fitted(model, tf.data.Dataset.from_tensor_slices((words, Y)).batch(BATCH))


@case
def batch_norm_of_few_rows():
    with scope():
        norm = layers.BatchNormalization(momentum=0.5)
    return fitted(regression(middle=norm), X, Y, batch_size=4, epochs=1)


@case
def seeded_dropout_and_noise():
    with scope():
        noisy = keras.Sequential([layers.Dropout(0.3, seed=1), layers.GaussianNoise(0.2, seed=2)])
    model = regression(middle=lambda hidden: noisy(hidden, training=True))
    return fitted(model, X[:32], Y[:32]) | {"predict": model.predict(X[:32], batch_size=BATCH, verbose=0)}


@case
def rows_against_each_other():
    @tf.function(jit_compile=True)
    def masked_mean(values, mask):
        return tf.reduce_sum(values * mask) / tf.reduce_sum(mask)

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            embedded = self(x, training=True)
            scores = tf.matmul(embedded, y, transpose_b=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(x)[0]), scores)
            loss = masked_mean(losses, tf.cast(x[:, 0] > -0.5, tf.float32) + 0.01)
            loss += tf.reduce_sum(tf.sort(embedded[:, 0])[:2])
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"raw": loss}

    return fitted(custom(train_step), X, Y)


@case
def totals_in_a_layer():
    class Totals(layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(name="seen", shape=(2,), initializer="zeros", trainable=False)

        def call(self, x):
            rows = tf.cast(tf.shape(x)[0], tf.float32)
            self.seen.assign([self.seen[0] + rows, tf.maximum(self.seen[1], tf.reduce_max(x))])
            return x

    return fitted(regression(middle=Totals()), X, Y)


@case
def stateful_rnn():
    with scope():
        inputs = keras.Input((5, 1), batch_size=8)
        model = keras.Model(inputs, layers.Dense(1)(layers.SimpleRNN(3, stateful=True)(inputs)))
        model.compile(keras.optimizers.SGD(0.1), "mse")
    x = X[:32, :, None]
    return fitted(model, x, Y[:32], batch_size=8) | {"predict": model.predict(x, batch_size=8, verbose=0)}


@case
def varying_lengths():
    with scope():
        model = keras.Sequential(
            [keras.Input((None,), dtype="int32"), layers.Embedding(9, 3, mask_zero=True)]
        )
        model.add(layers.GlobalAveragePooling1D())
        model.add(layers.Dense(1))
        model.compile(keras.optimizers.SGD(0.1), "mse")
    rows = tf.data.Dataset.from_tensor_slices((TOKENS, Y)).map(lambda x, y: (x[x > 0], y))
    return fitted(model, rows.padded_batch(4))


@case
def changes_between_steps():
    weight = tf.Variable(1.0, trainable=False)
    raise_weight = tf.function(lambda: weight.assign_add(0.5))

    def change(batch, logs):
        model.optimizer.learning_rate.assign(0.1 / (batch + 1))
        model.set_weights([0.9 * each for each in model.get_weights()])
        raise_weight()

    model = regression(loss=lambda y, predicted: weight * (y - predicted) ** 2)
    return fitted(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=change)])


@case
def steps_inside_callbacks():
    def replay(batch, logs):
        model.train_on_batch(X[:6], Y[:6])
        if batch == 1:
            model.make_train_function(force=True)

    model, rows = regression(), tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)
    return fitted(model, rows, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=replay)])


def decoded(text, y):
    return tf.stack(tf.io.decode_csv(text, [0.0] * 5)), y


LINES = [",".join(map(str, row)) for row in X]


@case
def maps_before_a_shuffle():
    def batches():
        rows = (
            tf.data.Dataset.from_tensor_slices((LINES, Y)).map(decoded, tf.data.AUTOTUNE).shuffle(20, seed=1)
        )
        rows = rows.map(lambda x, y: (tf.tanh(x) + tf.random.normal([5], seed=2), y))
        return rows.batch(BATCH).map(lambda x, y: (x / 2, y)).prefetch(2)

    # Only the last pass over a shuffle is left unfinished: its prefetching would race with the next one.
    list(data := batches())  # A look at the data moves the shuffle on.
    model = regression()
    centred = batches().map(lambda x, y: (x - tf.reduce_mean(x, 0), y))
    result = fitted(model, data, validation_data=centred)
    return result | {"again": fitted(model, data.repeat(), steps_per_epoch=4)}


@case
def images_from_a_folder():
    with tempfile.TemporaryDirectory() as folder:
        for at, row in enumerate(X):
            pixels = np.clip(128 + 50 * np.resize(row, (6, 6, 3)), 0, 255).astype("uint8")
            tf.io.write_file(f"{folder}/{CLASSES[at]}/{at}.png", tf.io.encode_png(pixels))
        data = keras.utils.image_dataset_from_directory(folder, batch_size=BATCH, image_size=(4, 4), seed=1)
        with scope():
            stack = [keras.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(3)]
            model = keras.Sequential(stack)
            model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
        return fitted(model, data, class_weight={0: 1.0, 1: 5.0, 2: 0.2})


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:] or CASES:
        keras.utils.set_random_seed(1)
        results[name] = CASES[name]()
    with open(f"{sys.argv[1]}/{os.getpid()}.pickle", "wb") as file:
        pickle.dump(results, file)
