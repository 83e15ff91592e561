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
# Without a plug-in, each task would be an MPI world of its own. The user's choice stands, and then the site's.
if ((${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} > 1)) && [[ -z ${SLURM_MPI_TYPE:-} ]] &&
    ! [[ $(scontrol show config) =~ MpiDefault\ *=\ *(pmi|cray) ]]; then
    library=$("$python" -c 'import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor())' || :)
    if [[ $library == *"Open MPI"* ]]; then export SLURM_MPI_TYPE=pmix; else export SLURM_MPI_TYPE=pmi2; fi
fi
run_job prepare "$@"
