"""Collective operations: through shared memory within a host, and through TensorFlow between hosts."""
