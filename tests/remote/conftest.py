import uuid

import fsspec
import pytest
import s3fs

from stepwell._filesystem import outages
from tests.remote import s3


@pytest.fixture(scope="package")
def server():
    server = s3.Server()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        patch.setattr(outages, "_FIRST_PAUSE", 0.01)
        patch.setattr(outages, "_LONGEST_PAUSE", 0.05)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
    s3fs.S3FileSystem.clear_instance_cache()
    server.close()


@pytest.fixture
def bucket(server):
    return server.new_bucket()


@pytest.fixture
def memory():
    """A store that costs no requests, for what does not depend on S3's ways."""
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    if (files := fsspec.filesystem("memory")).exists(url):
        files.rm(url, recursive=True)


@pytest.fixture(autouse=True)
def _nothing_is_left_locally(tmp_path, monkeypatch):
    (here := tmp_path / "working folder").mkdir()
    monkeypatch.chdir(here)
    yield
    assert list(here.iterdir()) == []
