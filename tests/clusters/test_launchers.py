import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

CLUSTERS = Path(__file__).parents[2] / "clusters"


def fake(folder, name, body):
    (folder / name).write_text(f"#!/bin/bash\n{body}\n")
    (folder / name).chmod(0o755)


def launch(folder, script, *args, **variables):
    """Run a launcher with the folder's fake programs in place of the real ones."""
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    return subprocess.run(
        ["bash", CLUSTERS / script, *args],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize("name", ["aws", "gcp", "machines"])
def test_ray_accepts_the_cluster_files(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((CLUSTERS / f"ray-up/{name}.yaml").read_text()))
    validate_config(config)
    commands = " ".join(
        command for key, value in config.items() if key.endswith("_commands") for command in value
    )
    assert commands.count("RAY_AUTH_MODE=token ray start") == commands.count("ray start") == 2
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands
    assert "ray-wheels" not in commands  # Ray's default is a nightly build.


def test_aws_nodes_do_not_get_rays_default_image():
    kinds = yaml.safe_load((CLUSTERS / "ray-up/aws.yaml").read_text())["available_node_types"]
    assert [kind["node_config"]["ImageId"] for kind in kinds.values()] == ["YOUR_IMAGE"] * 2


def test_own_machines_use_the_first_autoscaler_whatever_ray_up_exports(tmp_path):
    from ray.autoscaler._private.util import with_envs

    config = yaml.safe_load((CLUSTERS / "ray-up/machines.yaml").read_text())
    start = with_envs(config["head_start_ray_commands"], {"RAY_enable_autoscaler_v2": "1"})[-1]
    fake(tmp_path, "ray", 'echo "$RAY_enable_autoscaler_v2 $1"')
    fake(tmp_path, "start", start)
    assert launch(tmp_path, tmp_path / "start").stdout == "0 start\n"


def test_the_rayjob_has_a_token_and_resumes_from_its_volume():
    claim, job = yaml.safe_load_all((CLUSTERS / "kuberay/rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert head["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert (
        f"out={head['containers'][0]['volumeMounts'][0]['mountPath']}/" in job["spec"]["entrypoint"]
    )
    assert job["spec"]["entrypoint"].endswith("--resume")
    for installer in ("kuberay/Dockerfile", "ray-up/install.sh"):
        assert f"ray[default]=={cluster['rayVersion']}" in (CLUSTERS / installer).read_text()


def test_submit_wants_an_out_that_outlives_the_job(tmp_path):
    fake(tmp_path, "ray", 'printf "%s\\n" "$RAY_AUTH_MODE" "$@"')
    assert launch(tmp_path, "submit.sh", "out=runs/a").returncode == 2
    words = launch(tmp_path, "submit.sh", "out=s3://bucket/a b").stdout.splitlines()
    assert words[0] == "token"
    assert words[-4:] == ["distopt", "train", "out=s3://bucket/a b", "--resume"]


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("driver", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 2", 2, False),
        ("sleep 20 & kill -TERM $PPID; wait", 143, False),
        ("sleep 20 & kill -USR1 $PPID; wait", 143, True),
    ],
)
def test_slurm_passes_on_the_status_and_requeues_at_the_limit(tmp_path, driver, status, requeued):
    fake(tmp_path, "python", "[[ $2 == *ray.init* ]] || echo secret")
    fake(tmp_path, "srun", "exec sleep 60")
    fake(tmp_path, "scontrol", 'echo "$@"')
    checkpoint = "trap 'kill $!; sleep 0.1; exit 143' TERM"
    fake(tmp_path, "distopt", f'echo "$RAY_AUTH_TOKEN $*"; {checkpoint}; sleep 0.2; {driver}')
    done = launch(tmp_path, "slurm.sh", "out=a", SLURM_JOB_ID="7", SLURMD_NODENAME="node1")
    assert done.returncode == status
    assert done.stdout.splitlines() == ["secret train out=a --resume"] + ["requeue 7"] * requeued


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(("restarts", "status", "said"), [("0", 143, "requeue 7\n"), ("3", 1, "")])
def test_slurms_warning_may_come_while_ray_starts(tmp_path, restarts, status, said):
    fake(tmp_path, "python", "echo secret")
    fake(tmp_path, "timeout", "kill -USR1 $PPID; exec sleep 50")
    fake(tmp_path, "srun", "exec sleep 50")
    fake(tmp_path, "scontrol", 'echo "$@"')
    fake(tmp_path, "distopt", "echo trained")
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1", "SLURM_RESTART_COUNT": restarts}
    done = launch(tmp_path, "slurm.sh", "out=a", **job)
    assert (done.returncode, done.stdout) == (status, said)
