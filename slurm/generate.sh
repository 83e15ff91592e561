#!/usr/bin/env bash
# Write N-best lists, split over the tasks of the job, of an array, or of both.
#
#   sbatch --array=0-15 --gpus=1 slurm/generate.sh --model RUN --data DATA --split test --out NBEST
#   sbatch --array=0-15 --gpus=1 slurm/generate.sh rescore --model REVERSE --nbest NBEST --out NBEST2
#SBATCH --job-name=kgdist-generate
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
kgdist_home=${KGDIST_HOME:-$SLURM_SUBMIT_DIR}
# shellcheck source=slurm/job.sh
source "$kgdist_home/slurm/job.sh"
run_job generate "$@"
