#!/usr/bin/env bash
# Runs a command beside a one-node Slurm whose network is only a loopback of its own.
# It needs root, and Debian's slurm-wlm, munge and iproute2. Partitions: `requeue` and `cancel`,
# which say what becomes of a pre-empted job, and `urgent`, which pre-empts both.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
    exec unshare --net --uts bash "$0" --inside "$@"
fi
shift
hostname localhost
ip link set lo up
# Without an address besides 127.0.0.1, the resolver finds no IPv4 at all.
ip address add 127.0.0.2/8 dev lo

state=$(mktemp -d)
daemons=()
stop() {
    scancel --me || true
    kill "${daemons[@]}" || true
    wait
    rm -rf "$state"
}
trap stop EXIT

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONFIGURATION
ClusterName=loopback
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost CPUs=1
PartitionName=requeue Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancel Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONFIGURATION

mungekey --create --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" 2>"$state/munge.log" &
daemons+=($!)
sleep 1
for daemon in slurmctld slurmd; do
    "$daemon" -D >/dev/null 2>&1 &
    daemons+=($!)
done
for _ in {1..30}; do
    if [[ $(sinfo --noheader --partition=urgent --format=%t 2>/dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$state"/*.log >&2
echo "Error: Slurm did not start." >&2
exit 1
