# Set the addresses, the user and the key. Then from the repository's root, with a wheel in dist/:
#   ray up clusters/ray-up/machines.yaml
# This stops any other Ray on these machines.
cluster_name: distopt

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_FIRST_WORKER, YOUR_SECOND_WORKER]
auth:
  ssh_user: YOUR_USER
  ssh_private_key: ~/.ssh/YOUR_KEY # Ray copies it to the head, which starts the workers.

file_mounts:
  ~/distopt-dist: ./dist
  ~/distopt-install.sh: ./clusters/ray-up/install.sh
setup_commands:
  - bash ~/distopt-install.sh
head_setup_commands: []

# The dashboard listens on the head's loopback only. `ray dashboard` reaches it through SSH.
# Autoscaler v2 counts the head among these workers, and would leave one machine out.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 RAY_AUTH_MODE=token ray start --head --port=6379
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
