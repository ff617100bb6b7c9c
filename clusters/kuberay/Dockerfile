# From the repository's root:  docker build -f clusters/kuberay/Dockerfile -t IMAGE .
FROM python:3.12-slim

# KubeRay's health probes may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY distopt /src/distopt
# Keep Ray's version equal to rayVersion in rayjob.yaml.
RUN pip install --no-cache-dir /src "ray[default]==2.61.0"

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# A head probes the cloud metadata addresses unless its home holds this file.
RUN echo '{}' > ray_bootstrap_config.yaml
# GKE mounts NVIDIA's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
