#!/usr/bin/env bash
# From raw files to the paper's tables, as four jobs chained by dependencies. Prints their ids.
#
#   slurm/pipeline.sh [SBATCH_FLAG...] -- --train F --facts F [--general F --dev F --test F] --out DIR [--config C] [--set K=V]
#
# Run it directly, not through sbatch. Write sbatch's flags as --name=value. Training and generation get them all;
# preparation gets no GPUs, and the report one task. Submitted again, it does only what is missing.
# With --set experiment.seeds=N, training is an array with one job for each system and seed.
set -euo pipefail

usage() {
    sed -n '2,8s/^# \{0,1\}//p' "$0" >&2
    exit 2
}

here=$(cd "$(dirname "$0")" && pwd)
export KGDIST_HOME=${KGDIST_HOME:-${here%/*}}

all=() no_gpus=() one_task=() inputs=() settings=() out=
if [[ " $* " == *" -- "* ]]; then
    while [[ $1 != -- ]]; do
        [[ $1 == -* ]] || usage
        all+=("$1")
        case $1 in
        --gpu* | --gres* | -G* | --*-per-gpu*) ;;
        --nodes* | -N* | --ntasks* | -n* | --nodelist* | -w*) no_gpus+=("$1") ;;
        *) no_gpus+=("$1") one_task+=("$1") ;;
        esac
        shift
    done
    shift
fi
while (($#)); do
    case $1 in
    --out=* | --config=* | --set=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --out) out=${2:?--out needs a folder} && shift ;;
    --config | --set) settings+=("$1" "${2:?$1 needs a value}") && shift ;;
    *) inputs+=("$1") ;;
    esac
    shift
done
[[ -n $out ]] || usage
mkdir -p "$out/logs" # a job whose log has no folder fails without a word

after=()
submit() { # STAGE [SBATCH_FLAG...] SCRIPT [ARGUMENT...]
    local job
    job=$(sbatch --parsable --output="${out//%/%%}/logs/$1-%j.out" "${after[@]}" "${@:2}" "${settings[@]}")
    after=("--dependency=afterok:${job%%;*}" --kill-on-invalid-dep=yes)
    echo "$1 ${job%%;*}"
}

experiment=(experiment --data "$out/data" --out "$out" --stage)
kgdist_home=$KGDIST_HOME
# shellcheck source=slurm/job.sh
source "$here/job.sh"
runs=$("$python" -m kgdist "${experiment[@]}" count "${settings[@]}")
array=()
((runs == 1)) || array=("--array=0-$((runs - 1))")
submit prepare "${no_gpus[@]}" "$here/prepare.sh" "${inputs[@]}" --out "$out/data"
submit train "${all[@]}" "${array[@]}" "$here/train.sh" "${experiment[@]}" train
submit generate "${all[@]}" "$here/generate.sh" "${experiment[@]}" generate
submit report "${one_task[@]}" "$here/rerank.sh" "${experiment[@]}" report
