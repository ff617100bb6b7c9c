"""`s3://` on a real S3 server, which listens on loopback and knows only dummy credentials."""

import os
import signal
import subprocess
import sys
import threading
import uuid
from urllib.parse import parse_qs

import numpy as np
import pytest
import s3fs
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

import distopt
from distopt.runs.storage import Storage
from tests.helpers import TRAIN, fit, same_weights, tiny_cnn, trace


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Gate:
    """Before the server: it notes each request, and denies those that `denies` picks."""

    def __init__(self):
        self.server = create_backend_app("s3")
        self.requests, self.denies = [], None

    def __call__(self, request, respond):
        prefix = parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"].strip("/")
        self.requests.append((method, f"{path}/{prefix}" if prefix else path))
        if self.denies and self.denies(*self.requests[-1]):
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return self.server(request, respond)


@pytest.fixture(scope="module")
def gate():
    server = make_server("127.0.0.1", 0, Gate(), threaded=True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        assert s3fs.S3FileSystem().s3.meta.endpoint_url == os.environ["AWS_ENDPOINT_URL"]
        yield server.app
        s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()


@pytest.fixture
def bucket(gate):
    gate.denies, name = None, uuid.uuid4().hex
    s3fs.S3FileSystem().call_s3("create_bucket", Bucket=name)
    gate.requests.clear()
    return name


KILLED = """
import os, signal, sys, distopt
from distopt.engine.snapshot import CheckpointTimer
CheckpointTimer.due = lambda *_: True
def kill(report):
    if report.generation == 4:
        os.kill(os.getpid(), signal.SIGKILL)
distopt.fit("mlp", sys.argv[1], out=sys.argv[2], callbacks=kill, **{settings})
"""


def test_a_killed_run_resumes_with_credentials_for_its_prefix_only(gate, bucket, tmp_path):
    np.savez(data := tmp_path / "data.npz", x=TRAIN[0].numpy(), y=TRAIN[1].numpy())
    settings = {"generations": 6, "population": 4, "actors": 0, "evaluator": "loop"}
    out = f"s3://{bucket}/team/run"
    # A bulk delete is a POST to the bucket, which S3 authorises key by key.
    gate.denies = lambda method, path: method != "POST" and not path.startswith(f"{out[5:]}/")
    command = [sys.executable, "-c", KILLED.format(settings=settings), data, out]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    seen = []
    result = distopt.resume(out, callbacks=lambda report: seen.append(report.generation))
    expected = distopt.fit("mlp", data, out=False, **settings)
    assert seen == [4, 5, 6] and trace(result) == trace(expected)
    assert same_weights(distopt.load(out), expected.model)
    assert len(Storage(out).sizes("checkpoints")) == 2 and ".lock" not in Storage(out).sizes()


def test_a_misspelt_bucket_is_not_created(bucket):
    with pytest.raises(distopt.InputError, match="bucket does not exist"):
        fit(out=f"s3://{bucket}x/run")
    assert not s3fs.S3FileSystem().exists(f"{bucket}x")


def test_a_folder_made_in_the_console_is_empty(bucket):
    s3fs.S3FileSystem().call_s3("put_object", Bucket=bucket, Key="run/", Body=b"")
    assert fit(out=f"s3://{bucket}/run", generations=1).generations == 1
    with pytest.raises(distopt.InputError, match="already holds a run"):
        fit(out=f"s3://{bucket}/run")


def test_a_file_is_written_in_one_request(gate, bucket):
    Storage(f"s3://{bucket}/run").write("a/b", b"data")
    assert gate.requests == [("PUT", f"{bucket}/run/a/b")]


def test_failed_uploads_of_events_do_not_end_a_run(gate, bucket):
    gate.denies = lambda method, path: method == "PUT" and "tfevents" in path
    with pytest.warns(UserWarning, match="TensorBoard"):
        result = fit(out=f"s3://{bucket}/run", generations=2)
    assert same_weights(distopt.load(result.out, tiny_cnn()), result.model)
