"""Runs another script on one core, as if its host were no larger than a task's."""

import os
import runpy
import sys

import tensorflow  # noqa: F401  (First, so that the script is forked.)

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
