#!/usr/bin/env bash
# Rerank N-best lists. This is a job for one task, and needs no GPU.
#
#   sbatch slurm/rerank.sh tune --nbest DEV_NBEST2 --out weights.json
#   sbatch slurm/rerank.sh --nbest NBEST2 --weights weights.json --out replies.jsonl
#SBATCH --job-name=kgdist-rerank
#SBATCH --ntasks=1
set -euo pipefail
kgdist_home=${KGDIST_HOME:-$SLURM_SUBMIT_DIR}
# shellcheck source=slurm/job.sh
source "$kgdist_home/slurm/job.sh"
run_job rerank "$@"
