#!/bin/sh
# From the project's folder, with launch on the PATH:  sbatch cluster_specs/slurm.sbatch jobs/char_lstm.py
#SBATCH --job-name=launch
#SBATCH --nodes=2
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00

# With exec, the signal for scancel and the time limit reaches launch rather than this shell.
exec launch cluster_specs/slurm.yaml "$@"
