"""Apple's MPS has no float64. The meta device stands in for it, and so does a narrowed CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepwell import _devices, gradients
from stepwell.gradients import _clipping, _entries
from stepwell.graph._ops import audio, random, sorting

CLIPS = {
    "global_norm": lambda x: gradients.global_norm([x, x]),
    "by_global_norm": lambda x: gradients.clip_by_global_norm([x], 1.0)[0][0],
    "by a tensor": lambda x: gradients.clip_by_global_norm([x], x.new_ones(()), use_norm=2.0)[0][0],
    "by_norm": lambda x: gradients.clip_by_norm(x, 1.0),
    "by rows": lambda x: gradients.clip_by_norm(x, 1.0, axes=1),
    "by_average_norm": lambda x: gradients.clip_by_average_norm(x, 1.0),
    "by_value": lambda x: gradients.clip_by_value(x, -1.0, 1.0),
}
OPS = {
    "spectrogram": lambda x: audio.audio_spectrogram(x, window_size=2, stride=1),
    "mfcc": lambda x: audio.mfcc(x.new_ones(1, 2, 257), torch.tensor(16000)),
    "multinomial": lambda x: random.multinomial(x, torch.tensor(2)),
    "poisson": lambda x: random.poisson(torch.tensor([2]), x),
}


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            assert not (getattr(each, "is_meta", False) and each.dtype == torch.float64), func
        return result


@pytest.mark.parametrize("call", (CLIPS | OPS).values(), ids=CLIPS | OPS)
def test_no_float64_is_made_on_the_device(call):
    with LikeMps():
        assert call(torch.ones(3, 2, device="meta")).is_meta


@pytest.fixture
def narrow(monkeypatch):
    def narrowed():
        for module in (_devices, _clipping, _entries, random):
            monkeypatch.setattr(module, "widest_float", lambda device: torch.float32)

    return narrowed


@pytest.mark.parametrize("size", [0.0, 1e-30, 3.0, 1e30])
@pytest.mark.parametrize("call", CLIPS.values(), ids=CLIPS)
def test_float32_clips_alike_without_overflow(narrow, call, size):
    x = size * torch.tensor([[1.0, -2.0], [0.0, 0.0], [0.5, 0.25]])
    expected = call(x)
    narrow()
    torch.testing.assert_close(call(x), expected, rtol=1e-6, atol=0)


def test_ops_that_read_their_inputs_work_in_float32(narrow):
    narrow()
    x, bounds = torch.tensor([0.1, 0.6, 0.7]), torch.tensor([0.0, 1.0])
    assert sorting.histogram(x, bounds, torch.tensor(2)).tolist() == [1, 2]
    drawn = random.normal_between(torch.tensor([99]), *torch.tensor([0.0, 1.0, 2.0, 3.0]))
    assert 2 <= drawn.min() < drawn.max() <= 3
