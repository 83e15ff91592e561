# shellcheck shell=bash
# What the batch scripts share. They source it from the checkout: KGDIST_HOME, or else the folder of submission.
: "${kgdist_home:?}"

if [[ -x $kgdist_home/.venv/bin/python ]]; then
    python=${KGDIST_PYTHON:-$kgdist_home/.venv/bin/python}
else
    python=${KGDIST_PYTHON:-python3}
fi

# run_job COMMAND [ARGUMENT...] runs a kgdist command on every task of the allocation.
# If the first argument is not a flag, it names another command, such as `rescore` or `experiment`.
run_job() {
    local command=$1 status=0
    shift
    if [[ $# -gt 0 && $1 != -* ]]; then
        command=$1
        shift
    fi
    KGDIST_STOP_FILE=$(mktemp "$SLURM_SUBMIT_DIR/.kgdist-stop.XXXXXX" || mktemp) # where all nodes can write to it
    export KGDIST_STOP_FILE
    trap 'rm -f "$KGDIST_STOP_FILE"' EXIT
    trap : USR1 # should it reach this shell too
    # Without --export=ALL, `sbatch --export=...` would keep this script's variables from the tasks.
    srun --export=ALL --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        "$python" -m kgdist "$command" "$@" || status=$?
    # USR1 is the warning before the time limit. TERM comes from preemption, or from `scancel`, which must not requeue.
    local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    if grep -q SIGUSR1 "$KGDIST_STOP_FILE" || { ((status)) && [[ $(scontrol show job "$job") =~ PreemptTime=[0-9] ]]; }; then
        rm -f "$KGDIST_STOP_FILE"
        scontrol requeue "$job"
    fi
    return "$status"
}
