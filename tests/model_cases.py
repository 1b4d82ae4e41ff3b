"""Steps of ordinary models, for Keras 3 and tf-keras. A case takes the rows, and gives a step and a batch."""

import numpy as np
import tensorflow as tf

keras = tf.keras  # tf-keras under TF_USE_LEGACY_KERAS
L = keras.layers
IS_LEGACY = not hasattr(keras, "ops")
CASES = {}


class MissingError(Exception):
    """This Keras lacks what the case is about."""


def case(build):
    CASES[build.__name__] = build
    return build


def new(module, name, *args, **options):
    if not hasattr(module, name):
        raise MissingError(name)
    return getattr(module, name)(*args, **options)


def not_with_tf_keras(label, what):
    """Under tf-keras, has the case skip for want of `what`."""

    def missing(rows):
        raise MissingError(what)

    if IS_LEGACY:
        CASES[label] = missing


def floats(*shape):
    return np.random.uniform(size=shape).astype("float32")


def tokens(rows, length=5, words=11):
    """Zeros pad each row to the length."""
    kept = np.arange(length) < np.random.randint(1, length + 1, (rows, 1))
    return (np.random.randint(1, words, (rows, length)) * kept).astype("int32")


def compiled(model, optimizer=None, loss="mse", **options):
    """The rate is large, so that a wrong gradient shows in the weights."""
    model.compile(optimizer or keras.optimizers.SGD(0.5), loss, jit_compile=False, **options)
    getattr(model.optimizer, "inner_optimizer" if IS_LEGACY else "", model.optimizer).build(
        model.trainable_variables
    )
    return model


def training(x, forward, fixed=False, **options):
    given = keras.Input(x.shape[1:], batch_size=len(x) if fixed else None, dtype=x.dtype.name)
    model = compiled(keras.Model(given, result := forward(given)), **options)
    return model.train_step, (x, floats(len(x), *result.shape[1:]))


def layer(name, shape, *args, **options):
    """A dense layer comes first, so that the gradient has to pass through."""
    label = "-".join([name, *(key for key in options if key != "seed")])
    assert label not in CASES, label
    CASES[label] = lambda rows: training(
        floats(rows, *shape), lambda x: new(L, name, *args, **options)(L.Dense(shape[-1], "sigmoid")(x))
    )


def augmentation(name, *args, **options):
    CASES[name] = lambda rows: training(
        floats(rows, 10, 10, 3), lambda x: L.Conv2D(4, 3)(new(L, name, *args, **options)(x))
    )


SERIES, IMAGE, VOLUME = (6, 4), (6, 6, 4), (4, 4, 4, 2)
for _rank, _shape in enumerate((SERIES, IMAGE, VOLUME), 1):
    layer(f"Conv{_rank}D", _shape, 4, 2, strides=2)
    layer(f"Conv{_rank}D", _shape, 4, 2, dilation_rate=2, padding="same")
    layer(f"Conv{_rank}D", _shape, 4, 2, groups=2)
    layer(f"Conv{_rank}DTranspose", _shape, 3, 2, strides=2)
    layer(f"ConvLSTM{_rank}D", (2, *_shape), 2, 2, padding="same")
    for _name in ("MaxPooling", "AveragePooling", "UpSampling", "ZeroPadding", "Cropping"):
        layer(f"{_name}{_rank}D", _shape, 1 if _name == "Cropping" else 2)
    for _name in ("GlobalMaxPooling", "GlobalAveragePooling"):
        layer(f"{_name}{_rank}D", _shape)
    for _name in ("AdaptiveMaxPooling", "AdaptiveAveragePooling"):
        layer(f"{_name}{_rank}D", _shape, 3)
    layer(f"SpatialDropout{_rank}D", _shape, 0.3, seed=1)
    if _rank < 3:
        layer(f"DepthwiseConv{_rank}D", _shape, 2, depth_multiplier=2)
        layer(f"DepthwiseConv{_rank}D", _shape, 2, dilation_rate=2)
        layer(f"SeparableConv{_rank}D", _shape, 3, 2, strides=2)
        layer(f"SeparableConv{_rank}D", _shape, 3, 2, dilation_rate=2)
layer("Conv1D", SERIES, 3, 2, padding="causal", dilation_rate=2)
layer("UpSampling2D", IMAGE, interpolation="bilinear")
layer("Resizing", IMAGE, 9, 5, crop_to_aspect_ratio=True)
layer("BatchNormalization", IMAGE)
layer("BatchNormalization", SERIES, axis=1)
layer("BatchNormalization", IMAGE, trainable=False)
layer("BatchNormalization", IMAGE, renorm=True)
layer("LayerNormalization", SERIES)
layer("LayerNormalization", IMAGE, axis=[1, 2])
layer("GroupNormalization", IMAGE, 2)
layer("Normalization", SERIES, mean=0.5, variance=2.0)
for _name in ("RMSNormalization", "UnitNormalization", "PReLU", "Softmax", "Flatten", "Masking"):
    layer(_name, SERIES)
for _name in ("Dropout", "GaussianDropout", "GaussianNoise", "AlphaDropout"):
    layer(_name, SERIES, 0.3, seed=1)
layer("Dropout", SERIES, 0.3, noise_shape=(None, 1, 1), seed=1)
layer("Permute", SERIES, (2, 1))
layer("Reshape", SERIES, (-1, 3))
layer("RepeatVector", (4,), 3)
layer("ActivityRegularization", SERIES, 0.1, 0.1)
layer("EinsumDense", SERIES, "abc,cde->abde", (6, 2, 3), bias_axes="de")
for _name in ("SimpleRNN", "LSTM", "GRU"):
    layer(_name, SERIES, 3, dropout=0.2, recurrent_dropout=0.2, seed=1)
    # It draws in the loop, whose turns one process takes in no fixed order.
    not_with_tf_keras(f"{_name}-dropout-recurrent_dropout", "repeatable dropout in a recurrent layer")
    layer(_name, (3, 4), 3, unroll=True, go_backwards=True)

augmentation("CenterCrop", 7, 7)
augmentation("Rescaling", 2.0, 1.0)
augmentation("RandomCrop", 7, 7, seed=1)
augmentation("RandomFlip", seed=1)
augmentation("RandomTranslation", 0.2, 0.2, seed=1)
for _name in ("RandomRotation", "RandomZoom", "RandomContrast"):
    augmentation(_name, 0.2, seed=1)
augmentation("RandomShear", 0.2, 0.2, seed=1)
augmentation("RandomGrayscale", seed=1)
for _name in ("MixUp", "CutMix", "RandomPerspective"):
    augmentation(_name, seed=1)
for _name in (
    *("RandomBrightness", "RandomHue", "RandomSaturation", "RandomSharpness", "RandomInvert"),
    *("RandomColorDegeneration", "RandomErasing", "RandomGaussianBlur", "RandomElasticTransform"),
):
    augmentation(_name, 0.5, value_range=(0, 1), seed=1)
augmentation("RandomPosterization", 4, value_range=(0, 1), seed=1)
augmentation("RandomColorJitter", (0, 1), 0.2, 0.2, 0.2, 0.2, seed=1)
augmentation("Solarization", 0.2, 0.5, value_range=(0, 1), seed=1)
for _name in ("AutoContrast", "Equalization"):
    augmentation(_name, value_range=(0, 1))


def on_words(label, forward, **options):
    CASES[label] = lambda rows: training(
        tokens(rows), lambda x: forward(L.Embedding(11, 4, mask_zero=True)(x)), **options
    )


def optimizer(label, name, rate, words=11, **options):
    """Its gradients are dense and sparse."""
    CASES[label] = lambda rows: training(
        tokens(rows),
        lambda x: L.Dense(3)(L.Embedding(words, 4)(x)),
        optimizer=new(keras.optimizers, name, rate, **options),
    )


def ours(name, **options):
    if IS_LEGACY:
        raise MissingError(name)
    import launcher.layers

    return getattr(launcher.layers, name)([3, 3], **options)


on_words("masked_average", lambda x: L.GlobalAveragePooling1D()(x))
on_words("masked_batch_norm", lambda x: L.BatchNormalization()(x))
on_words("masked_LSTM", lambda x: L.LSTM(3, return_sequences=True)(x))
on_words("masked_GRU", lambda x: L.GRU(3)(x))
on_words("masked_Bidirectional", lambda x: L.Bidirectional(L.LSTM(3, return_sequences=True))(x))
on_words("stacked_cells", lambda x: L.RNN([L.LSTMCell(3), L.GRUCell(3)])(x))
on_words("TimeDistributed", lambda x: L.TimeDistributed(L.Dense(3))(x))
on_words("our_LSTM", lambda x: ours("LSTM", return_sequences=True)(x))
on_words("our_GRU", lambda x: ours("GRU")(x))
on_words("causal_attention", lambda x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
on_words("attention_dropout", lambda x: L.MultiHeadAttention(2, 3, dropout=0.2)(x, x))
on_words("grouped_attention", lambda x: new(L, "GroupQueryAttention", 3, 4, 2)(x, x, use_causal_mask=True))
on_words("Attention", lambda x: L.Attention(use_scale=True)([x, x], use_causal_mask=True))
on_words("AdditiveAttention", lambda x: L.AdditiveAttention()([x, x]))
on_words("merges", lambda x: L.Dot(2, normalize=True)([L.Concatenate()([x, L.Maximum()([x, x * x])])] * 2))
on_words("spectral_norm", lambda x: new(L, "SpectralNormalization", L.Dense(3))(x))
for _name in ("Adam", "AdamW", "RMSprop", "Adagrad", "Adafactor", "Lion"):
    optimizer(_name, _name, 0.1)
for _name in ("clipnorm", "global_clipnorm", "clipvalue"):
    optimizer(_name, "SGD", 9.0, **{_name: 0.01})
optimizer("moving_average", "SGD", 0.5, use_ema=True)
optimizer("large_embedding", "Adam", 0.1, words=30000)
optimizer("accumulation", "SGD", 0.5, gradient_accumulation_steps=2)
not_with_tf_keras("accumulation", "gradient_accumulation_steps")
for _name in ("LSTM", "GRU"):
    CASES[f"stateful_{_name}"] = lambda rows, name=_name: training(
        floats(rows, *SERIES), getattr(L, name)(3, stateful=True), fixed=True
    )


@case
def three_embeddings(rows):
    """For each, tf-keras's optimiser lists the batch's words, in a vector that is longer than the batch."""
    layers = [L.Embedding(11, 4) for _ in range(3)]
    return training(tokens(rows), lambda x: L.Dense(1)(L.Dense(256)(L.Add()([each(x) for each in layers]))))


def mixed(rows, policy):
    scaled = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=64)

    def forward(x):
        x = L.BatchNormalization(dtype=policy)(L.Conv2D(4, 2, dtype=policy)(x))
        return L.Dense(2, dtype="float32")(L.LayerNormalization(dtype=policy)(x))

    return training(floats(rows, *IMAGE), forward, optimizer=scaled if policy == "mixed_float16" else None)


CASES["mixed_float16"] = lambda rows: mixed(rows, "mixed_float16")
CASES["mixed_bfloat16"] = lambda rows: mixed(rows, "mixed_bfloat16")


@case
def float8(rows):
    model = keras.Sequential([keras.Input(SERIES), L.Dense(4), L.EinsumDense("abc,cd->abd", (6, 3))])
    new(model, "quantize", "float8")
    return compiled(model).train_step, (floats(rows, *SERIES), floats(rows, 6, 3))


def scored(rows, labels, loss="mse", metrics=()):
    classes = np.random.randint(4, size=(rows, 3) if labels == "map" else rows)
    y = {"index": classes, "map": classes, "one_hot": np.eye(4)[classes], "bit": classes[:, None] % 2}[labels]
    x = floats(*classes.shape, 5)
    last = L.Dense(1, "sigmoid") if labels == "bit" else L.Dense(4, "softmax")
    model = compiled(keras.Sequential([keras.Input(x.shape[1:]), last]), loss=loss, weighted_metrics=metrics)
    return model.train_step, (x, y.astype("float32"), floats(*classes.shape))


def loss(labels, name, **options):
    label = "-".join(["loss", name, *options])
    CASES[label] = lambda rows: scored(rows, labels, new(keras.losses, name, **options))


def metric(labels, name, *args, **options):
    fits = "sparse_categorical_crossentropy" if labels in ("index", "map") else "mse"
    label = "-".join(["metric", name, *(key for key in options if key != "sparse_y_pred")])
    CASES[label] = lambda rows: scored(rows, labels, fits, [new(keras.metrics, name, *args, **options)])


for _name in (
    *("CategoricalCrossentropy", "CategoricalFocalCrossentropy", "CategoricalHinge", "CosineSimilarity"),
    *("Huber", "KLDivergence", "LogCosh", "MeanAbsoluteError", "MeanAbsolutePercentageError", "Poisson"),
    *("MeanSquaredLogarithmicError", "Dice", "Tversky"),
):
    loss("one_hot", _name)
for _name in ("BinaryCrossentropy", "BinaryFocalCrossentropy", "Hinge", "SquaredHinge"):
    loss("bit", _name)
loss("one_hot", "CategoricalCrossentropy", label_smoothing=0.1)
loss("index", "SparseCategoricalCrossentropy")
loss("index", "CategoricalGeneralizedCrossEntropy")
loss("map", "SparseCategoricalCrossentropy", ignore_class=0)
for _name in ("AUC", "Precision", "Recall", "BinaryAccuracy", "BinaryIoU", "TruePositives", "R2Score"):
    metric("bit", _name)
for _name in (
    *("F1Score", "CategoricalAccuracy", "RootMeanSquaredError", "CosineSimilarity"),
    *("PearsonCorrelation", "ConcordanceCorrelation"),
):
    metric("one_hot", _name)
not_with_tf_keras("metric-F1Score", "F1Score that weighs rows")
metric("bit", "PrecisionAtRecall", 0.5)
metric("bit", "AUC", thresholds=[0.2, 0.3, 0.7])
metric("one_hot", "AUC", multi_label=True, num_labels=4)
metric("one_hot", "Precision", top_k=2)
metric("one_hot", "Recall", class_id=1)
metric("one_hot", "TopKCategoricalAccuracy", 2)
metric("one_hot", "OneHotMeanIoU", 4)
metric("index", "SparseTopKCategoricalAccuracy", 2)
metric("map", "SparseCategoricalAccuracy")
metric("map", "MeanIoU", 4, sparse_y_pred=False)
metric("map", "MeanIoU", 4, sparse_y_pred=False, ignore_class=0)


@case
def ctc(rows):
    model = keras.Sequential([keras.Input((12, 4)), L.Dense(11)])
    return compiled(model, loss=new(keras.losses, "CTC")).train_step, (floats(rows, 12, 4), tokens(rows, 3))


def small_convnet():
    layers = [L.Conv2D(3, 2), L.BatchNormalization(), L.Dropout(0.5), L.Flatten(), L.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input(IMAGE), *layers])
    return compiled(model, loss="sparse_categorical_crossentropy", metrics=["accuracy"])


@case
def evaluate(rows):
    return small_convnet().test_step, (floats(rows, *IMAGE), np.random.randint(4, size=rows))


@case
def predict(rows):
    return small_convnet().predict_step, (floats(rows, *IMAGE),)


def by_hand(objective):
    """A step of the user's own, on a dense layer's outputs and padded labels."""

    def build(rows):
        model = compiled(keras.Sequential([keras.Input((12, 4)), L.Dense(11)]))

        def step(batch):
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(objective(model(batch[0]), batch[1]))
            weights = model.trainable_variables
            model.optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))
            return value

        return step, (floats(rows, 12, 4), tokens(rows, 3))

    CASES[objective.__name__] = build
    return objective


@by_hand
def masked_mean(scores, labels):
    return tf.boolean_mask(scores[:, :3] ** 2, labels > 0)


@by_hand
def in_batch_negatives(scores, labels):
    pairs = tf.matmul(scores[:, 0], scores[:, 1], transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(pairs)[0]), pairs)


@by_hand
def last_word(scores, labels):
    ends = tf.math.count_nonzero(labels, 1, dtype=tf.int32) - 1
    return tf.gather_nd(scores, tf.stack([tf.range(tf.shape(scores)[0]), ends], 1)) ** 2


@by_hand
def gather_in_rows(scores, labels):
    return tf.gather(scores, labels, batch_dims=1) ** 2


@by_hand
def gather_nd_in_rows(scores, labels):
    return tf.gather_nd(scores, labels[..., None], batch_dims=1) ** 2


@by_hand
def gather_columns(scores, labels):
    return tf.gather(scores, [2, 0, 2], axis=1) ** 2


@by_hand
def take_along_axis(scores, labels):
    return keras.ops.take_along_axis(scores, labels[..., None], 1) ** 2


not_with_tf_keras("take_along_axis", "keras.ops")


@by_hand
def largest_scores(scores, labels):
    return tf.math.top_k(scores, 2).values ** 2


@by_hand
def image_patches(scores, labels):
    return tf.image.extract_patches(scores[..., None], [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, "VALID") ** 2


@by_hand
def structural_similarity(scores, labels):
    return tf.image.ssim(scores[..., None], tf.tanh(scores[..., None]), 1.0, filter_size=3)


@by_hand
def spectrogram(scores, labels):
    return tf.abs(tf.signal.stft(tf.reshape(scores, [-1, 132]), 16, 8))


@by_hand
def dense_ctc(scores, labels):
    lengths = tf.math.count_nonzero(labels, 1, dtype=tf.int32)
    return tf.nn.ctc_loss(labels, scores, lengths, tf.fill(tf.shape(lengths), 12), logits_time_major=False)


@by_hand
def sparse_ctc(scores, labels):
    sparse, lengths = tf.sparse.from_dense(labels), tf.fill(tf.shape(labels)[:1], 12)
    return tf.nn.ctc_loss(sparse, scores, None, lengths, logits_time_major=False, blank_index=0)
