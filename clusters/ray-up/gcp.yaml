# Set the project and the image. Then from the repository's root, with a wheel in dist/:
#   ray up clusters/ray-up/gcp.yaml
cluster_name: distopt
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            # An Ubuntu image with NVIDIA's driver: projects/PROJECT/global/images/family/FAMILY
            sourceImage: YOUR_IMAGE
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: g2-standard-4
      disks: *disks
      scheduling:
        onHostMaintenance: TERMINATE

file_mounts:
  ~/distopt-dist: ./dist
  ~/distopt-install.sh: ./clusters/ray-up/install.sh
setup_commands:
  - bash ~/distopt-install.sh cryptography google-api-python-client gcsfs
head_setup_commands: []

# The dashboard listens on the head's loopback only. `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
