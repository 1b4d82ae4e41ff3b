"""A job's files to a host that does not share our disk, and back."""
