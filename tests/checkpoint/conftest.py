import uuid

import pytest

from tests.checkpoint.publishing import seaweed


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweed.serving(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in seaweed.environment(s3).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    with seaweed.proxy(s3) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.store)])
def place(request, tmp_path):
    return str(tmp_path / "run") if request.param == "folder" else request.getfixturevalue("bucket")
