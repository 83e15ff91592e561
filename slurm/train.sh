#!/usr/bin/env bash
# Train with one rank for each task. Before its time limit the job saves, and requeues itself.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 slurm/train.sh --config paper --data DATA --out RUN
#
# Add `--stage-to /local/scratch` to read the shards from each node's own disk.
#SBATCH --job-name=kgdist-train
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
kgdist_home=${KGDIST_HOME:-$SLURM_SUBMIT_DIR}
# shellcheck source=slurm/job.sh
source "$kgdist_home/slurm/job.sh"
run_job train "$@"
