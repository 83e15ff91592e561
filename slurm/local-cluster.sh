#!/usr/bin/env bash
# A throw-away SLURM cluster on this host, for testing sbatch scripts.
#
#   eval "$(local-cluster.sh up DIR)"   # starts it; prints `export SLURM_CONF=...`
#   local-cluster.sh down DIR           # cancels its jobs and stops it
#
# With SLURM_LOCAL_HOSTS=1, as root, each node is a host of its own: a network namespace with an address and a host
# name, which nothing outside can reach. That needs iproute2, and SLURM's commands then go through `run`:
#
#   local-cluster.sh run DIR COMMAND...      # on the controller's host
#   local-cluster.sh link DIR NODE down|up   # cuts a node's cable, or mends it
#
# Jobs in the partition `urgent` preempt those in `local`, the default, which get 30 seconds of grace.
#
# Needs Debian's packages: slurmctld slurmd slurm-client munge.
# All state (configuration, key, logs, spool, pid files) lives under DIR.
# Settings, from the environment:
#   SLURM_LOCAL_NODES  nodes, named n1..nN     (default 2)
#   SLURM_LOCAL_CPUS   CPUs claimed per node   (default 8)
#   SLURM_LOCAL_MEM    MiB claimed per node    (default 65536)
#   SLURM_LOCAL_GPUS   fake GPUs per node      (default 2; 0 for none)
#   SLURM_LOCAL_PORT   controller port; node i listens on PORT+i (default 16817)
#   SLURM_LOCAL_MPI    the site's MpiDefault   (default none)
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "local-cluster: $*" >&2
    exit 1
}

# Prints the pid in pid file $1 if it is a live daemon started from this DIR.
live_pid() {
    local pid
    pid=$(cat "$1" 2>/dev/null) || return 1
    [[ $pid =~ ^[0-9]+$ ]] || return 1
    grep -qaF -- "$dir/" "/proc/$pid/cmdline" 2>/dev/null || return 1
    echo "$pid"
}

stop() {
    local pid i
    if pid=$(live_pid "$1"); then
        kill "$pid" 2>/dev/null || true
        for ((i = 0; i < 100; i++)); do
            live_pid "$1" >/dev/null || break
            sleep 0.1
        done
        if live_pid "$1" >/dev/null; then kill -KILL "$pid" 2>/dev/null || true; fi
    fi
    rm -f "$1"
}

has_hosts() { [[ -e $dir/hosts ]]; }

# on HOST COMMAND... runs a command on a node or on ctl, the controller's host.
on() {
    if ! has_hosts; then
        "${@:2}"
        return
    fi
    # `ip netns exec` would hide /sys/fs/cgroup, which slurmd needs.
    # shellcheck disable=SC2016
    nsenter --net="/run/netns/$prefix-$1" unshare --uts --mount bash -c \
        'hostname "$1" && mount --bind "$0/hosts/$1" /etc/hosts && exec "${@:2}"' "$dir" "$@"
}

address() { # of node number $1, or with 254 of the controller
    if has_hosts; then echo "10.254.0.$1"; else echo 127.0.0.1; fi
}

make_hosts() {
    local name i
    mkdir "$dir/hosts"
    for name in ctl $(seq -f n%g "$nodes"); do
        {
            printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$name" # as on Debian, a host's own name is loopback
            [[ $name == ctl ]] || echo "$(address 254) ctl"
            for ((i = 1; i <= nodes; i++)); do [[ $name == "n$i" ]] || echo "$(address $i) n$i"; done
        } >"$dir/hosts/$name"
        ip netns add "$prefix-$name"
        ip -n "$prefix-$name" link set lo up
    done
    ip -n "$prefix-ctl" link add switch up type bridge
    ip -n "$prefix-ctl" address add "$(address 254)/24" dev switch
    for ((i = 1; i <= nodes; i++)); do
        ip -n "$prefix-ctl" link add "n$i" up master switch type veth peer name eth0 netns "$prefix-n$i"
        ip -n "$prefix-n$i" address add "$(address $i)/24" dev eth0
        ip -n "$prefix-n$i" link set eth0 up
    done
}

write_config() {
    local host user i gres='' listen=CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
    host=$(hostname -s)
    if has_hosts; then host=ctl listen=; fi
    user=$(id -un)
    if ((gpus > 0)); then gres=" Gres=gpu:$gpus"; fi
    cat >"$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=$host($(address 254))
SlurmctldPort=$port
$listen
SlurmUser=$user
SlurmdUser=$user
AuthType=auth/munge
CredType=cred/munge
# A requeued job waits cred_expire + 1 seconds (default 120 + 1).
AuthInfo=socket=$dir/munge.sock,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/slurmd-%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/filetxt
JobCompLoc=$dir/log/jobs.log
MpiDefault=${SLURM_LOCAL_MPI:-none}
TmpFS=$dir/spool/%n
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
EOF
    for ((i = 1; i <= nodes; i++)); do
        mkdir -p "$dir/spool/n$i"
        if has_hosts; then host=n$i; fi
        echo "NodeName=n$i NodeHostname=$host NodeAddr=$(address $i) Port=$((port + i))" \
            "CPUs=$cpus RealMemory=$mem$gres"
    done >>"$SLURM_CONF"
    cat >>"$SLURM_CONF" <<EOF
PartitionName=local Nodes=ALL Default=YES MaxTime=INFINITE State=UP GraceTime=30
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2 PreemptMode=OFF
EOF
    # A GPU needs a File= that exists; nothing ever opens these.
    for ((i = 0; i < gpus; i++)); do
        ln -sf /dev/null "$dir/dev/gpu$i"
        echo "Name=gpu File=$dir/dev/gpu$i"
    done >"$dir/gres.conf"
}

up() {
    local nodes=${SLURM_LOCAL_NODES:-2} cpus=${SLURM_LOCAL_CPUS:-8} mem=${SLURM_LOCAL_MEM:-65536}
    local gpus=${SLURM_LOCAL_GPUS:-2} port=${SLURM_LOCAL_PORT:-16817} tool file addr i
    for tool in munged mungekey slurmctld slurmd sinfo; do
        command -v "$tool" >/dev/null ||
            die "$tool not found: apt-get install slurmctld slurmd slurm-client munge"
    done
    # No*InAddrAny binds to the address of the host's own name, whatever NodeAddr says.
    addr=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 { print $1 }') || true
    [[ $addr == 127.0.0.1 || ${SLURM_LOCAL_HOSTS:-0} == 1 ]] ||
        die "$(hostname) resolves to '$addr', not 127.0.0.1: the daemons would listen there"
    for file in "$dir"/run/*.pid; do
        if live_pid "$file" >/dev/null; then die "already running in $dir"; fi
    done

    mkdir -p "$dir"/{run,log,state,dev}
    trap down EXIT # leave nothing half-started
    if [[ ${SLURM_LOCAL_HOSTS:-0} == 1 ]]; then make_hosts; fi
    write_config
    mungekey --create --force --keyfile="$dir/munge.key"
    munged --socket="$dir/munge.sock" --key-file="$dir/munge.key" --origin=127.0.0.1 \
        --pid-file="$dir/run/munged.pid" --log-file="$dir/log/munged.log" \
        --seed-file="$dir/munged.seed" >&2
    on ctl slurmctld -c -f "$SLURM_CONF" >&2
    for ((i = 1; i <= nodes; i++)); do
        on "n$i" slurmd -c -f "$SLURM_CONF" -N "n$i" >&2
    done
    SECONDS=0
    until (($(on ctl sinfo -h -N -p local -o %t 2>/dev/null | grep -cx idle) == nodes)); do
        ((SECONDS < 30)) || die "nodes did not come up; see $dir/log"
        sleep 0.2
    done
    trap - EXIT
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
}

down() {
    local file i
    # Job steps outlive their slurmd, so end the jobs first.
    if live_pid "$dir/run/slurmctld.pid" >/dev/null; then
        on ctl scancel --partition=local,urgent || true
        for ((i = 0; i < 100; i++)); do
            [[ -n $(on ctl squeue -h 2>/dev/null) ]] || break
            sleep 0.2
        done
    fi
    for file in "$dir"/run/slurmd-*.pid "$dir/run/slurmctld.pid" "$dir/run/munged.pid"; do
        stop "$file"
    done
    if has_hosts; then
        for file in "$dir"/hosts/*; do ip netns delete "$prefix-${file##*/}" || true; done
        rm -r "$dir/hosts"
    fi
}

run() { on ctl "$@"; }

link() { ip -n "$prefix-ctl" link set "$1" "$2"; }

[[ "${1:-} $#" =~ ^((up|down)\ 2|link\ 4|run\ [0-9]+)$ && $# -ge 2 ]] ||
    die "usage: ${0##*/} up|down DIR, run DIR COMMAND..., or link DIR NODE down|up"
dir=$(realpath -m -- "$2")
# slurm.conf is written unquoted, and Unix socket paths under DIR must fit in 107 bytes.
[[ $dir =~ ^[A-Za-z0-9_./-]{2,60}$ ]] || die "DIR must be at most 60 of [A-Za-z0-9_./-]: $dir"
export SLURM_CONF=$dir/slurm.conf
prefix=kgdist-$(cksum <<<"$dir" | cut -d" " -f1)
"$1" "${@:3}"
