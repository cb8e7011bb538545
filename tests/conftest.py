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
