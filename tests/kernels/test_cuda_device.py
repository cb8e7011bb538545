"""What only a real GPU can show: streams, races, synchronisation and several devices."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.kernels.cuda.abi import CHUNK
from tests.helpers import assert_same_bits
from tests.optim.cases import ALL_OPTIONS, RECIPE

pytestmark = pytest.mark.cuda
SIZES = (300 * CHUNK + 5, 7, 2 * CHUNK)


def made(devices=("cuda",) * 3, **options):
    generator = torch.Generator().manual_seed(0)
    params = []
    for size, device in zip(SIZES, devices, strict=True):
        param, gradient = torch.randn(2, size, generator=generator, device="cpu")
        params.append(param.to(device, copy=True).requires_grad_())
        params[-1].grad = gradient.to(device, copy=True)
    return params, sw.optim.AdamW(params, lr=sw.schedules.cosine_decay(0.1, 50), **options)


def stepped(params, optimizer, steps=20):
    for _ in range(steps):
        for param in params:
            param.grad = param.grad * -0.9  # at a new address, while the last step may be running
        optimizer.step()
    return [param.detach() for param in params]


def keep_busy():
    torch.cuda._sleep(200_000_000)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("options", [{"fused": True}, RECIPE, ALL_OPTIONS], ids=str)
def test_a_dense_step_never_waits(options):
    params, optimizer = made(**options)
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    scaler.scale(torch.ones((), device="cuda"))
    for step in range(4):
        params[1].grad.fill_(torch.inf if step == 2 else 1)
        with no_synchronisation() if step else contextlib.nullcontext():
            scaler.step(optimizer)
            scaler.update()
    assert optimizer.skipped_steps == 1
    assert [optimizer.state[param]["step"].item() for param in params] == [3] * 3
    assert optimizer.state[params[0]]["step"].is_cuda


def test_a_host_that_runs_ahead_changes_no_bit():
    expected = stepped(*made(**RECIPE))
    params, optimizer = made(**RECIPE)
    stepped(params, optimizer, 1)
    keep_busy()
    assert_same_bits(stepped(params, optimizer, 19), expected)


def test_gradients_at_any_place_in_a_bucket_give_the_same_bits():
    results = []
    for offset in range(4):
        params, optimizer = made(**RECIPE)
        for param in params:
            param.grad = torch.cat([param.grad[:offset], param.grad])[offset:]
        optimizer.step()
        results.append([param.detach() for param in params])
    assert_same_bits(results, results[:1] * 4)


def test_it_follows_the_current_stream():
    expected = stepped(*made(**RECIPE), 4)
    params, optimizer = made(**RECIPE)
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            keep_busy()  # a kernel on another stream would not wait for the new gradients
            result = stepped(params, optimizer, 1)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize(
    "devices", [("cuda", "cpu", "cuda"), ("cuda:1",) * 3, ("cuda:1", "cuda:0", "cpu")], ids=str
)
def test_parameters_anywhere(devices):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    expected = stepped(*made(("cpu",) * 3, **RECIPE), 3)
    assert_close(stepped(*made(devices, **RECIPE), 3), expected, check_device=False)


def test_offsets_beyond_32_bits():
    size = 2**31 + 2 * CHUNK
    if torch.cuda.mem_get_info()[0] < 5 * size:
        pytest.skip("needs 11 GB of GPU memory")
    param = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    param.grad = torch.ones_like(param)
    sw.optim.SGD([param], lr=1.0).step()
    assert [each.item() for each in param.aminmax()] == [-1, -1]
