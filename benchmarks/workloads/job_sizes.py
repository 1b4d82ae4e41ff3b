"""What the ordinary jobs have in common in TensorFlow and in PyTorch."""

BATCH = {
    "convnet": 128,
    "photos": 64,
    "text": 64,
    "wide": 256,
    "batch norm": 128,
    "gru": 128,
    "custom loop": 128,
}
