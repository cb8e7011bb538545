import contextlib
import gc
import os
import tempfile

# Before torch loads. Threads that spin while they wait would starve tests that run side by side.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from tests.device import running_on

with contextlib.suppress(ModuleNotFoundError):  # the GPU check does without it
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
    settings.load_profile("repeatable")

# Tests compile from nothing, and leave the user's own cache alone.
_cache = tempfile.TemporaryDirectory(prefix="stepwell-tests-")
os.environ["STEPWELL_CACHE_DIR"] = _cache.name

# No test may find real credentials, ask a cloud for some, or reach a real store.
for _name in [
    name
    for name in os.environ
    if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_", "MLFLOW_", "WANDB_"))
]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_MAX_ATTEMPTS="1",
    # Without a server of the tests' own, a client refuses this before it opens a socket.
    AWS_ENDPOINT_URL="no endpoint",
    STORAGE_EMULATOR_HOST="no endpoint",
    FSSPEC_GS_TOKEN="anon",
    FSSPEC_GCS_TOKEN="anon",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # which has an endpoint of its own
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        help="run only the tests marked cuda or any_device, on this device; cpu is a rehearsal",
    )


def pytest_configure(config):
    if config.getoption("device") == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the same bits each time
        # The fork server's children could not use CUDA once an import there had asked for it.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        chosen = {item for item in items if item.get_closest_marker("cuda") or _moves(item)}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def pytest_collection_finish():
    gc.freeze()  # or each full collection, here and in forked workers, visits all that is loaded


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked
    _cache.cleanup()


@pytest.fixture(autouse=True)
def _same_start():
    # `torch.manual_seed` takes milliseconds to note the seed for GPUs that are not there.
    seeded = torch if torch.accelerator.is_available() else torch.default_generator
    seeded.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request):
    with running_on(request.config.getoption("device") if _moves(request.node) else None):
        yield


def _moves(item):
    return item.get_closest_marker("any_device") and not item.get_closest_marker("cpu_only")


def pytest_runtest_setup(item):
    needs_cuda = item.get_closest_marker("cuda") or item.config.getoption("device") == "cuda"
    if needs_cuda and not torch.cuda.is_available():
        pytest.skip(f"needs a CUDA device, and torch {torch.__version__} finds none")
