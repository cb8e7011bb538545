import pytest

from tests.examples import fake_fashion


@pytest.fixture(scope="session")
def tiny_fashion(tmp_path_factory):
    """Do not write in it."""
    return fake_fashion.write(tmp_path_factory.mktemp("fashion") / "tiny fashion")
