#!/bin/bash
# Trains on a running cluster through Ray's job server, from the folder that holds your code.
#
#   RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 clusters/submit.sh [run.toml] key=value... out=URL
#
# Ray uploads the current folder, less what .gitignore and .rayignore name.
set -euo pipefail

out=
for word in "$@"; do
    if [[ $word == out=* ]]; then out=${word#out=}; fi
done
if [[ $out != /* && $out != *://* ]]; then
    echo "Give out= as a URL or an absolute path on the head: a job's own folder is deleted." >&2
    exit 2
fi

RAY_AUTH_MODE=token exec ray job submit --working-dir . -- distopt train "$@" --resume
