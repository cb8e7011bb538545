import torch

from stepwell._compat.autograd import after_backward


def test_a_callback_runs_once_every_gradient_is_there():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    seen = []
    second.register_post_accumulate_grad_hook(
        lambda _: after_backward(lambda: seen.append(first.grad.item()))
    )
    (first * 3 * second).backward()
    assert seen == [3]
