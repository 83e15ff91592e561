#!/usr/bin/env bash
# Have a teacher write rows from facts, split over the tasks of the job, of an array, or of both.
#
#   sbatch --array=0-15 --gpus=1 slurm/synthesize.sh --facts DOCS --teacher NAME --out ROWS
#SBATCH --job-name=kgdist-synthesize
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
kgdist_home=${KGDIST_HOME:-$SLURM_SUBMIT_DIR}
# shellcheck source=slurm/job.sh
source "$kgdist_home/slurm/job.sh"
run_job synthesize "$@"
