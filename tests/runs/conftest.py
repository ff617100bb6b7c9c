import uuid

import fsspec
import pytest

from distopt.runs.folder import RunFolder


@pytest.fixture
def remote():
    url = f"memory://{uuid.uuid4().hex}"
    yield f"{url}/run"
    if fsspec.filesystem("memory").exists(url):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "remote"])
def out(request, tmp_path, remote):
    return str(tmp_path / "my run[1]") if request.param == "local" else remote


@pytest.fixture
def folder(out):
    with RunFolder.create(out) as folder:
        folder.write_config({})
        yield folder
