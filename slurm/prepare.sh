#!/usr/bin/env bash
# Prepare data. Several tasks share the work through MPI, and each uses all of its cores.
#
#   sbatch --nodes=4 --cpus-per-task=32 slurm/prepare.sh --general F --train F --facts F --out DATA
#SBATCH --job-name=kgdist-prepare
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
kgdist_home=${KGDIST_HOME:-$SLURM_SUBMIT_DIR}
# shellcheck source=slurm/job.sh
source "$kgdist_home/slurm/job.sh"
if ((${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} > 1)); then
    export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2} # without it, each task would be an MPI world of its own
fi
run_job prepare "$@"
