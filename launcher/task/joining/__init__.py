"""Watching a script join its cluster, which is where TensorFlow hangs in silence and opens listeners."""
