"""Runs that outlast a terminal. There is no daemon: the run folder is the state."""
