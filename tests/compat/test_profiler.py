import torch

from stepwell._compat.profiler import is_profiling


def test_a_running_profiler_is_seen():
    assert not is_profiling()
    with torch.profiler.profile(acc_events=True):
        assert is_profiling()
