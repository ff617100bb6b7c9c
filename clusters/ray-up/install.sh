#!/bin/bash
# Installs the wheel in ~/distopt-dist, and any packages named, on a node that `ray up` starts.
set -euo pipefail

export PATH=$HOME/.local/bin:$PATH
command -v uv >/dev/null || curl -LsSf https://astral.sh/uv/install.sh | sh
# Ray needs the same Python on every node, down to the patch version.
[[ -d ~/distopt-env ]] || uv venv --python 3.12.11 ~/distopt-env
# Every node gets torch's default build, with or without a GPU. For a driver older than 580, put
# UV_TORCH_BACKEND=cu126 before this script in the cluster's setup_commands.
uv pip install --python ~/distopt-env --reinstall-package distopt \
    ~/distopt-dist/distopt-*.whl "ray[default]==2.61.0" "$@"

# Ray runs each of its commands in a shell that reads this file.
line='source ~/distopt-env/bin/activate; export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0'
grep -qxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
