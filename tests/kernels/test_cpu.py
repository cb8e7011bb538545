import math
import platform
import sys
from unittest import mock

import pytest
import torch

import stepwell as sw
from stepwell import _kernel_cache as cache
from stepwell.kernels import reference
from stepwell.kernels.cpu import compiler, tensor_metadata, threads
from tests.helpers import assert_same_bits, run_python
from tests.optim.cases import RECIPE, awkward_parameters, everything, plain_parameters, train

DIGEST = """
import hashlib, torch, stepwell as sw
from tests.optim.cases import *
digest = hashlib.sha256()
for dtype in torch.float32, torch.float64, torch.bfloat16:
    for param in outcome(train(sw.optim.Adam(awkward_parameters(dtype)[:-1], **RECIPE), 3))[0]:
        digest.update(param.double().numpy().tobytes())
half = torch.ones(40, dtype=torch.float16)
half.grad = half.clone()
sw.optim.SGD([half], lr=0.25, clip_norm=100).step()
print(digest.hexdigest(), half.unique().tolist())
"""


def test_same_bits_on_a_cpu_without_vector_extensions():
    result = run_python(DIGEST, NUMBA_CPU_NAME="generic")
    assert result.endswith("[0.75]")
    assert result == run_python(DIGEST)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use the fallbacks")
def test_the_fast_paths_are_in_use():
    assert threads._openmp is not None
    assert tensor_metadata.tensor_metadata_reader() is not None
    with mock.patch.object(reference.ReferenceLaunch, "__call__") as slow:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64):
            train(sw.optim.Adam(awkward_parameters(dtype)[:-1], **RECIPE), 3, gaps=True)
    assert not slow.called, platform.machine()


def test_plain_threads_give_the_same_bits():
    torch.set_num_threads(4)
    expected = everything(train(sw.optim.Adam(awkward_parameters(), **RECIPE), 2))
    with mock.patch.object(threads, "_openmp", None):
        assert_same_bits(
            everything(train(sw.optim.Adam(awkward_parameters(), **RECIPE), 2)), expected
        )


def test_a_forked_child_can_step():
    code = """
        import os, signal, torch, stepwell as sw
        param = torch.zeros(1_000_000)
        param.grad = torch.ones(1_000_000)
        optimizer = sw.optim.SGD([param], lr=1.0)
        optimizer.step()
        if not (child := os.fork()):
            signal.alarm(30)
            optimizer.step()
            os._exit(int(not (param.numpy() == -2).all()))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_half_precision_is_torchs(dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (every_value[1:] + every_value[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (math.inf, -math.inf)]
    all_ones = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([every_value, ties, *beside, all_ones, torch.tensor([3.4e38, 65520.0])])
    param = torch.zeros(len(values), dtype=dtype)
    param.grad_dtype = torch.float32
    param.grad = -values
    sw.optim.SGD([param], lr=1.0).step()
    assert_same_bits(param, values.to(dtype))


def test_new_settings_compile_nothing():
    train(sw.optim.Adam(plain_parameters(), **RECIPE), 1)
    with mock.patch.object(compiler, "address_of") as compile_:
        settings = dict(lr=sw.schedules.cosine_decay(0.3, 5), betas=(0.1, 0.2), eps=0.5)
        train(sw.optim.Adam([torch.ones(99)], **settings, **{**RECIPE, "clip_norm": 7}), 3)
    assert not compile_.called


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
        return tmp_path / "kernels"

    def compilations(self):
        compiler.kernel_for.cache_clear()
        param = torch.ones(3)
        param.grad = torch.ones(3)
        tensor_metadata.tensor_metadata_reader()
        with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as spy:
            sw.optim.SGD([param], lr=0.5).step()
        assert param.tolist() == [0.5] * 3
        return spy.call_count

    def test_is_used(self):
        assert [self.compilations(), self.compilations()] == [1, 0]

    @pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + b"?"])
    def test_a_damaged_file_is_replaced(self, folder, damage):
        self.compilations()
        for file in folder.iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert [self.compilations(), self.compilations()] == [1, 0]

    def test_a_folder_that_others_can_write_to_is_not_trusted(self, folder):
        self.compilations()
        folder.chmod(0o777)
        assert self.compilations() == 1

    def test_a_folder_that_cannot_be_made(self, folder):
        folder.write_text("in the way")
        assert [self.compilations(), self.compilations()] == [1, 1]

    def test_a_failed_write_leaves_nothing(self, folder):
        with mock.patch("os.replace", side_effect=OSError(28, "No space left on device")):
            cache.write("key", b"code")
        assert list(folder.iterdir()) == []


@pytest.mark.parametrize("openmp", [threads._openmp, None], ids=["openmp", "plain"])
def test_every_thread_flushes_denormals_if_the_caller_does(openmp):
    def denormals():
        optimizer = sw.optim.Adam([param])
        optimizer.step()
        return int(optimizer.state[param]["exp_avg_sq"].view(torch.int32).count_nonzero())

    torch.set_num_threads(2)
    param = torch.ones(4_000_000)
    param.grad = torch.full_like(param, 1e-20)
    with mock.patch.object(threads, "_openmp", openmp):
        assert denormals() == len(param)
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush")
        try:
            assert denormals() == 0
        finally:
            torch.set_flush_denormal(False)
        # torch's threads have their own mode back.
        assert (param.grad * param.grad).count_nonzero() == denormals() == len(param)


@pytest.mark.parametrize("harm", ["cut", "empty", "flipped", "folder", "shared", "read-only"])
def test_a_harmed_cache_only_costs_a_compilation(harm, tmp_path, monkeypatch):
    def step():
        compiler.kernel_for.cache_clear()
        return everything(train(sw.optim.Adam(plain_parameters()), 2))

    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    expected = step()
    folder = tmp_path / "kernels"
    files = list(folder.iterdir())
    assert files
    for file in files:
        code = file.read_bytes()
        file.unlink()
        if harm == "folder":
            file.mkdir()
        else:
            flipped = code[:-1] + bytes([code[-1] ^ 1])
            file.write_bytes({"cut": code[:100], "flipped": flipped}.get(harm, b""))
    folder.chmod({"shared": 0o777, "read-only": 0o500}.get(harm, 0o700))
    try:
        assert_same_bits(step(), expected)
    finally:
        folder.chmod(0o700)
    assert not list(folder.glob("*.tmp"))


def test_tensors_that_go_a_few_at_a_time_get_the_same_bits(monkeypatch):
    def trained():
        torch.manual_seed(0)
        params = [torch.randn(size, requires_grad=True) for size in (40, 0, 300, 7, 90, 20)]
        optimizer = sw.optim.LAMB(params, update_clip_norm=0.001)
        for step in range(3):
            for index, param in enumerate(params):
                param.grad = None if index == step else torch.randn_like(param)
            optimizer.step()
        return params, len(optimizer._stepper.plan.executor._parts())

    at_once, one = trained()
    monkeypatch.setattr("stepwell.kernels.plan._CACHED_ELEMENTS", 100)
    in_waves, several = trained()
    assert (one, several) == (1, 4)
    assert_same_bits(in_waves, at_once)
