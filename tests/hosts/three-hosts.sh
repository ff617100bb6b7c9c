#!/usr/bin/env bash
# Run a command on the head of a sealed three-host Ray cluster (needs root and iproute2).
#
#   [VENV=dir] [NODE_ARGS='--num-cpus=4'] [RAY_xxx=...] three-hosts.sh COMMAND...
#
# Host N (1 = head) is 10.77.0.N, with its own network, PID, mount and UTS namespaces.
# Only the head sees the current folder. No host has a route out. COMMAND can call
#
#   hostctl kill N       SIGKILL the host's processes (its address still refuses connections)
#   hostctl cut|mend N   take its switch port down or up
#   hostctl join N       boot a new host, or a killed one again
#   hostctl bytes N      print the bytes it has sent and received
set -euo pipefail

if [[ $$ != 1 ]]; then  # Become PID 1 of a new namespace: when we exit, all of it ends.
    mapfile -t keep < <(env | grep -E '^(RAY_[a-z]|RAY_NODE_TYPE_NAME=|DISTOPT_|NODE_ARGS=)')
    venv=$(realpath "${VENV:-${VIRTUAL_ENV:?set VENV to a virtual environment that has Ray}}")
    setpriv --pdeathsig KILL unshare --net --pid --fork --kill-child --mount-proc \
        env -i "${keep[@]}" VENV="$venv" PATH="$venv/bin:/run/bin:/usr/sbin:/usr/bin" \
        LANG=C.UTF-8 PYTHONPATH="$PWD" HOME=/run/home RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL= \
        RAY_AUTH_TOKEN="$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')" \
        RAY_AUTH_MODE=token RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0 \
        RAY_raylet_start_wait_time_s=120 bash "$0" "$@"
    exit
fi
trap 'exit 130' INT TERM
export SRC=$PWD
declare -A init  # host number -> PID of its first process

on() { nsenter --target "${init[$1]}" --net --pid --mount --uts --wdns="$2" "${@:3}"; }

boot() {
    local n=$1 role=(--address=10.77.0.1:6379) pid
    [[ $n == 1 ]] && role=(--head --port=6379 --include-dashboard=false --no-monitor)
    if [[ ! -e /run/netns/host$n ]]; then
        ip netns add "host$n"
        ip link add "port$n" master switch up type veth peer name eth0 netns "host$n"
        ip -n "host$n" address add "10.77.0.$n/24" dev eth0
        ip -n "host$n" link set eth0 up
        ip -n "host$n" link set lo up
    fi
    nsenter --net="/run/netns/host$n" unshare --pid --fork --kill-child --mount-proc --uts bash -ec '
        cd /; hostname "host$1"
        for dir in "$SRC" /tmp /dev/shm; do mount -t tmpfs none "$dir"; done
        if [[ $1 == 1 ]]; then mount --mkdir --bind /run/src "$SRC"; fi
        mount --mkdir --bind /run/venv "$VENV"; umount /run/src
        echo > /run/booted; sleep infinity & wait' _ "$n" 2>>/run/log &
    pid=$!; disown; read -r < /run/booted
    init[$n]=$(pgrep -P $pid)
    on "$n" / ray start "${role[@]}" --node-ip-address="10.77.0.$n" --resources="{\"host$n\": 100}" \
        --object-store-memory=1000000000 --include-log-monitor=false \
        ${NODE_ARGS:---num-cpus=4} >>/run/log 2>&1 &
}

serve() {
    while read -r verb n < /run/request; do
        case $verb in
            kill) kill -KILL "${init[$n]}" ;;
            cut) ip link set "port$n" down ;;
            mend) ip link set "port$n" up ;;
            join) boot "$n" && wait $! ;;
            bytes) awk -v port="port$n:" '$1 == port {print $2, $10}' /proc/net/dev ;;
            *) false ;;
        esac > /run/output && status=0 || status=$?
        echo $status > /run/reply
    done
}

mount -t tmpfs none /run
mkdir /run/{bin,home,netns}
mount --mkdir --bind "$SRC" /run/src
mount --mkdir --bind "$VENV" /run/venv
mkfifo /run/{booted,request,reply}
echo '{}' > ~/ray_bootstrap_config.yaml  # without it the head probes cloud metadata addresses
{ echo 127.0.0.1 localhost; for n in {1..9}; do echo "10.77.0.$n host$n"; done; } > /run/hosts
mount --bind /run/hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
cat > /run/bin/hostctl <<'END'
#!/bin/sh
exec 9> /run/lock; flock 9
echo "$@" > /run/request; read -r status < /run/reply; cat /run/output; exit "$status"
END
chmod +x /run/bin/hostctl
ip link add switch up type bridge

starting=()
for n in 1 2 3; do boot $n; starting+=($!); done
for pid in "${starting[@]}"; do wait "$pid" || { cat /run/log >&2; exit 1; }; done
echo "three-hosts: up in $SECONDS s" >&2
serve &
on 1 "$SRC" env --default-signal RAY_ADDRESS=10.77.0.1:6379 "$@" <&0 &
wait $!
