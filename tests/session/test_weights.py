"""Batches with unequal numbers of counted items accumulate into the step of one large batch."""

import contextlib
import math

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.errors import NonFiniteError, StepwellError
from tests.device import standing_in
from tests.helpers import assert_same_bits
from tests.session.test_devices import reads_of
from tests.session.toys import Unsized, line_session

OPTIMIZERS = {
    "ours": lambda params: sw.optim.AdamW(params, sw.schedules.cosine_decay(0.1, 5), clip_norm=1),
    "torch's": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1),
    "torch's fused": lambda params: torch.optim.AdamW(params, 0.1, fused=True),
}


def tagger(dtype=torch.float64, sparse=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 3, sparse=sparse), nn.Linear(3, 2)).to(dtype)


def batch_of(count, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = (torch.randint(n, (12,), generator=generator) for n in (7, 2))
    return tokens, labels, torch.arange(12) < count


def loss_of(model, tokens, labels, mask):
    """NaN for an empty mask, and so is each of its gradients."""
    losses = nn.functional.cross_entropy(model(tokens), labels, reduction="none")
    return (losses * mask).sum() / mask.sum()


def in_large_batches(model, optimizer, steps):
    """The losses of a bare loop that makes one batch of each step's."""
    losses = []
    for batches in steps:
        whole = [torch.cat(parts) for parts in zip(*batches, strict=True)]
        losses.append((loss := loss_of(model, *whole)).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


class Losses(sw.Hook):
    def __init__(self):
        self.seen = []

    def after_step(self, session):
        self.seen.append(session.losses.get("loss"))


def weighted(model, optimizer, counts, *, on_device=False, times=1, hooks=(), **options):
    data, losses = [batch_of(count, seed) for seed, count in enumerate(counts)], Losses()
    options |= dict(data=data, epochs=1, progress=False, hooks=[losses, *hooks])
    with (
        standing_in() if on_device else contextlib.nullcontext(),
        sw.Session(model=model, optimizer=optimizer, **options) as session,
    ):
        for batch in session:
            with session.autocast():
                loss = loss_of(model, *batch)
            session.minimize(loss, weight=None if times is None else batch[2].sum() * times)
    return losses.seen


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_step_is_that_of_one_large_batch(kind, on_device):
    counts = [1, 12, 3, 0, 5, 0, 0, 0, 7, 9, 2]  # the last step is short
    model, whole = tagger(), tagger()
    made = OPTIMIZERS[kind]
    losses = weighted(model, made(model.parameters()), counts, accumulate=3, on_device=on_device)
    batches = [batch_of(count, seed) for seed, count in enumerate(counts)]
    steps = [batches[start : start + 3] for start in range(0, 11, 3)]
    assert losses == pytest.approx(in_large_batches(whole, made(whole.parameters()), steps))
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("on_device", [False, True])
def test_sparse_gradients_are_weighted_too(on_device):
    model, whole = tagger(sparse=True), tagger()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    weighted(model, optimizer, [2, 0, 9], accumulate=3, on_device=on_device)
    batches = [batch_of(count, seed) for seed, count in enumerate([2, 0, 9])]
    in_large_batches(whole, torch.optim.SGD(whole.parameters(), 0.1), [batches])
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_without_weight_makes_no_update(kind, on_device, precision):
    model = tagger(torch.float32)
    optimizer = OPTIMIZERS[kind](model.parameters())
    options = dict(accumulate=2, on_device=on_device, precision=precision)
    assert weighted(model, optimizer, [0, 0, 0, 0], **options) == [None, None]
    assert_same_bits(model.state_dict(), tagger(torch.float32).state_dict())
    if kind == "ours":  # whose schedule keeps up with the session
        assert optimizer.param_groups[0]["lr"] == sw.schedules.cosine_decay(0.1, 5)(2)


def test_the_size_of_the_weights_does_not_reach_the_loss_scale():
    def run(counts, times):
        model = tagger(torch.float32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        weighted(model, optimizer, counts, times=times, accumulate=2, precision="float16")
        return model.state_dict()

    assert_same_bits(run([1, 12, 9, 2] * 3, 2**40), run([1, 12, 9, 2] * 3, 2**-20))
    assert_same_bits(run([4] * 12, 1000), run([4] * 12, None))
    assert not torch.equal(run([4] * 12, 1)["1.bias"], tagger(torch.float32)[1].bias)


@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_weights_on_an_accelerator_are_not_waited_for(policy):
    model = tagger()
    optimizer = sw.optim.SGD(model.parameters(), 0.1, skip_nonfinite=True)
    data = [batch_of(count, count) for count in (3, 0, 0, 0, 5, 1)]
    options = dict(data=data, accumulate=2, max_steps=9, on_nonfinite=policy, progress=False)
    with (
        standing_in(),
        sw.Session(model=model, optimizer=optimizer, **options) as session,
        reads_of(session) as reads,
    ):
        for batch in session:
            session.minimize(loss_of(model, *batch), weight=batch[2].sum())
    assert set(reads.steps) == {9}


@pytest.mark.parametrize(
    ("weight", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("3", TypeError), (torch.ones(2), ValueError)],
)
def test_a_bad_weight_is_refused(weight, error):
    model, session = line_session()
    with session, pytest.raises(error, match="weight"):
        session.run(lambda: session.minimize(model(1), weight=weight))
    assert model.weight == 0


def minimize_each(model, session, weights):
    """Calls `minimize` for each batch once with each weight."""
    for batch in session:
        for weight in weights:
            session.minimize(model(batch), weight=weight)


def test_a_bad_weight_on_an_accelerator_is_a_fault():
    with standing_in():
        model, session = line_session(data=[1], max_steps=3)
        with pytest.raises(NonFiniteError, match=r"weight .* is negative .* step 1"), session:
            minimize_each(model, session, [torch.tensor(-1)])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("weights", [(None, 2), (2, None)])
def test_calls_with_and_without_a_weight_do_not_mix(weights, accumulate):
    model, session = line_session(data=[1], accumulate=accumulate)
    with pytest.raises(StepwellError, match="both with and without weight="), session:
        minimize_each(model, session, weights)


def test_two_updates_in_an_accumulated_step_are_refused_and_not_saved(tmp_path):
    model, session = line_session(tmp_path, data=[1], accumulate=2)
    with session, pytest.raises(StepwellError, match=r"twice in one batch.*Add the losses"):
        minimize_each(model, session, [None, None])
    assert sw.latest_checkpoint(tmp_path) is None


@pytest.mark.parametrize(
    ("data", "expected"),
    [(range(5), [False, True, False, True, True]), (Unsized(range(3)), [False, True, False])],
)
def test_the_last_batch_of_a_step_is_known(data, expected):
    with sw.Session(data=data, epochs=1, accumulate=2, progress=False) as session:
        assert [session.is_last_batch for _ in session] == expected


class Clip(sw.Hook):
    def __init__(self):
        self.norms = []

    def before_update(self, session):
        params = session.models["model"].parameters()
        self.norms.append(nn.utils.clip_grad_norm_(params, 0.01).item())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_before_update_sees_the_whole_unscaled_gradient_of_all_optimizers(precision):
    model, whole, clip = tagger(torch.float32), tagger(torch.float32), Clip()
    optimizers = {str(i): sw.optim.SGD(each.parameters(), 1) for i, each in enumerate(model)}
    weighted(model, optimizers, [12, 6], accumulate=2, hooks=[clip], precision=precision)
    loss_of(whole, *map(torch.cat, zip(batch_of(12, 0), batch_of(6, 1), strict=True))).backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.01).item()
    assert clip.norms == [pytest.approx(norm, rel=2e-3)]
    for param, start in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(start - param, start.grad, rtol=0.02, atol=2e-5)


def test_before_update_also_precedes_a_step_that_the_program_makes():
    model, session = line_session(data=[5], max_steps=2, hooks=[clip := Clip()])
    (optimizer,) = session.optimizers.values()
    with session:
        for batch in session:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (clip.norms, model.weight.item()) == ([5, 5], pytest.approx(-0.02))
    model, session = line_session(hooks=[Clip()])
    with session, pytest.raises(StepwellError, match="is given a closure"):
        session.run(session.optimizers["optimizer"].step, lambda: model(1).backward())
