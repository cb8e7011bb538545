"""Where the tests marked `any_device` put their tensors. `pytest --device` chooses it."""

import contextlib
from unittest import mock

import torch

chosen = None  # unless such a test is running under that option


def device():
    return chosen or "cpu"


def standing_in():
    """In this block, sessions treat the CPU as they do an accelerator."""
    return mock.patch("stepwell.session._devices._STANDING_IN", True)


@contextlib.contextmanager
def running_on(name):
    """With deterministic algorithms. "cpu" is a rehearsal, and None changes nothing."""
    global chosen
    if name is None:
        yield
        return
    before = torch.are_deterministic_algorithms_enabled()
    chosen = name
    torch.use_deterministic_algorithms(True)
    try:
        with contextlib.ExitStack() as stack:
            if name == "cpu":  # the optimizers' tests run without the packages of a session
                with contextlib.suppress(ImportError, AttributeError):
                    stack.enter_context(standing_in())
            yield
    finally:
        chosen = None
        torch.use_deterministic_algorithms(before)
