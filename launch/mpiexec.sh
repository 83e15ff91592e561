#!/usr/bin/env bash
# Train under MPI, with any mpiexec options in MPIEXEC_FLAGS (such as a host file):
#
#   launch/mpiexec.sh RANKS --config paper --data DATA --out RUN
set -euo pipefail
read -ra flags <<<"${MPIEXEC_FLAGS:-}"
exec mpiexec "${flags[@]}" -n "${1:?usage: mpiexec.sh RANKS [arguments of kgdist train]}" kgdist train "${@:2}"
