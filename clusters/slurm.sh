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
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID
export HEAD=$SLURMD_NODENAME PORT=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS=$HEAD:$PORT

start_node() {
    local role=(--address="$RAY_ADDRESS")
    mkdir -p "$RAY_TMPDIR"
    if [[ $SLURMD_NODENAME == "$HEAD" ]]; then
        role=(--head --port="$PORT" --include-dashboard=false)
        # A head probes the cloud metadata addresses unless its home holds this file.
        PYTHONUSERBASE=$(python -c 'import site; print(site.getuserbase())')
        export PYTHONUSERBASE HOME=$RAY_TMPDIR
        echo '{}' >"$HOME/ray_bootstrap_config.yaml"
    fi
    exec ray start --block "${role[@]}" --num-cpus="$SLURM_CPUS_ON_NODE" >/dev/null
}
export -f start_node

export RAY_gcs_server_port_wait_time_s=120 # How long a node waits for the head.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --quiet bash -ec start_node &
nodes=$!
stop_nodes() {
    kill "$nodes" 2>/dev/null && wait "$nodes" || true
}
trap stop_nodes EXIT

timeout 300 python - <<'END' || { echo "Ray did not start on all nodes." >&2; exit 1; }
import os, time, ray

ray.init(logging_level="error", log_to_driver=False)
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(0.5)
END

distopt train "$@" --resume &
driver=$!
out_of_time=false
trap 'kill "$driver" || true' TERM
trap 'out_of_time=true; kill "$driver" || true' USR1
# A signal ends `wait` early, so wait again until the driver has checkpointed and gone.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
wait "$driver" && status=0 || status=$?
if $out_of_time && ((status == 143)); then
    stop_nodes
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
