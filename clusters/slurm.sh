#!/bin/bash
# Trains on every node of a Slurm job, and goes on from the last checkpoint when requeued.
#
#   sbatch [--nodes=4 --gpus-per-node=8 ...] clusters/slurm.sh [run.toml] key=value... out=FOLDER
#
# Submit it from the environment that has distopt, with `out` on the shared file system.
#
#SBATCH --job-name=distopt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

task= stopped=false out_of_time=false
stop_task() {
    stopped=true
    [[ -z $task ]] || kill "$task" 2>/dev/null || true
}
trap stop_task TERM
trap 'out_of_time=true; stop_task' USR1

# Runs a command, passes signals on to it as SIGTERM, and leaves its exit status in $status.
run() {
    status=143
    if $stopped; then return; fi
    "$@" &
    task=$!
    if $stopped; then stop_task; fi
    # A signal ends `wait` early, so wait again until the command has saved its work and gone.
    while kill -0 "$task" 2>/dev/null; do wait "$task" || true; done
    wait "$task" && status=0 || status=$?
    task=
}

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID
export HEAD=$SLURMD_NODENAME PORT=$((20000 + SLURM_JOB_ID % 5000 * 2))
export RAY_ADDRESS=$HEAD:$PORT

start_node() {
    local role=(--address="$RAY_ADDRESS")
    mkdir -p "$RAY_TMPDIR"
    if [[ $SLURMD_NODENAME == "$HEAD" ]]; then
        role=(--head --port="$PORT" --ray-client-server-port=$((PORT + 1)) --include-dashboard=false)
        # A head probes the cloud metadata addresses unless its home holds this file.
        PYTHONUSERBASE=$(python -c 'import site; print(site.getuserbase())')
        export PYTHONUSERBASE HOME=$RAY_TMPDIR
        echo '{}' >"$HOME/ray_bootstrap_config.yaml"
    fi
    exec ray start --block "${role[@]}" --num-cpus="$SLURM_CPUS_ON_NODE" >/dev/null
}
export -f start_node

export RAY_gcs_server_port_wait_time_s=120 # How long a node waits for the head.
srun --export=ALL --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 --quiet bash -ec start_node &
nodes=$!
stop_nodes() {
    kill "$nodes" 2>/dev/null && wait "$nodes" || true
}
trap stop_nodes EXIT

run timeout 300 python -c '
import os, time, ray

ray.init(logging_level="error", log_to_driver=False)
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(0.5)
'
if $out_of_time && ((${SLURM_RESTART_COUNT:-0} >= 3)); then # Or it might requeue for ever.
    echo "The time limit came before Ray had started. Give a longer --time." >&2
    exit 1
elif ((status)) && ! $stopped; then
    echo "Ray did not start on all nodes." >&2
    exit 1
fi

run distopt train "$@" --resume
if $out_of_time && ((status == 143)); then
    stop_nodes
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
