"""Ranks on an accelerator read nothing between log steps, and end as they do on the CPU."""

import contextlib
import io
import math
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stepwell as sw
from stepwell.distributed._gradients import all_reduce
from stepwell.errors import NonFiniteError
from stepwell.session import _loop
from tests.device import standing_in
from tests.distributed import ranks
from tests.helpers import assert_same_bits
from tests.session.test_devices import NAN, batch_of, network, reads_of, steps_of, values_with
from tests.session.test_summaries import Kept

POLICIES = ["stop", "skip", "rollback", "ignore"]


def steps_that_read(folder, policy, accumulate, wrap):
    model = network()
    trained = sw.distributed.replicate(model) if wrap else model
    optimizer = sw.optim.SGD(model.parameters(), 0.01, skip_nonfinite=True)
    hooks = [
        sw.hooks.Summaries(every_steps=10),
        sw.hooks.Evaluation(lambda _: {"score": torch.ones(())}, every_steps=10),
        sw.hooks.EarlyStopping("eval/score", patience=5),
        sw.hooks.StopAfter(hours=1),
    ]
    data = [batch_of(1 + dist.get_rank()), batch_of(3)]
    options = dict(on_nonfinite=policy, accumulate=accumulate, hooks=hooks, progress=False)
    options |= dict(data=data, max_steps=20, model=trained, optimizer=optimizer)
    with standing_in(), sw.Session(folder, **options) as session, reads_of(session) as reads:
        for batch in session:
            session.log(size=batch.sum())
            session.minimize(trained(batch).square().mean())
    return sorted(set(reads.steps) - {0})


def story(folder, values, *, skips=False, inside=lambda session: None, kind=list, **options):
    """All that a run leaves behind. Only rank 1 gets the bad values."""
    model, kept, evaluated, error = network(), Kept(), [], None
    optimizer = sw.optim.Adam(model.parameters(), 0.1, skip_nonfinite=skips)
    hooks = [
        sw.hooks.Summaries(every_steps=8, writers=[kept]),
        sw.hooks.Evaluation(lambda s: evaluated.append(s.step) or {}, every_steps=6),
    ]
    options = dict(epochs=1, save_steps=12, keep=None, progress=False, hooks=hooks) | options
    data = kind(map(batch_of, values if dist.get_rank() else range(2, 32)))
    session = sw.Session(folder, model=model, optimizer=optimizer, data=data, **options)
    with contextlib.redirect_stderr(said := io.StringIO()):
        try:
            with session:
                for _ in steps_of(session, model):
                    inside(session)
        except (NonFiniteError, SystemExit) as caught:
            error = repr(caught)
    dist.barrier()
    saved = [sw.load_checkpoint(path) for path in sorted(folder.glob("step-*"))]
    words = [error, said.getvalue(), evaluated, [each.step for each in saved]]
    tensors = [{name: each[name] for name in model.state_dict()} for each in saved]
    if error is None:
        words += [session.step, sorted(session.metrics.items()), session.losses]
        tensors.append(dict(model.state_dict()))
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return repr(words), tensors, dict(kept.values)


def signal_rank_0_in_step_16(session):
    if session.step == 15 and dist.get_rank() == 0:
        signal.raise_signal(signal.SIGTERM)


SOME = values_with(at3=NAN, at14=NAN, at15=math.inf, at24=NAN, at30=NAN)
MANY = values_with(at13=NAN, at14=NAN, at15=NAN)
STORIES = {
    "calm": (values_with(), {}),
    "calm, accumulated": (values_with(), dict(accumulate=4)),
    "stop": (values_with(at14=NAN), {}),
    "stop, at a save": (values_with(at12=NAN), {}),
    "stop, at the end": (values_with(at29=NAN), dict(accumulate=4)),
    "stop, before a signal": (values_with(at14=NAN), dict(inside=signal_rank_0_in_step_16)),
    "stop, read by one rank": (
        values_with(at14=NAN),
        dict(inside=lambda session: dist.get_rank() == 0 and session.losses),
    ),
    "skip": (SOME, dict(skips=True, retries=2)),
    "skip, accumulated": (SOME, dict(skips=True, accumulate=2)),
    "skip, read by one rank": (
        SOME,
        dict(skips=True, accumulate=2, inside=lambda s: dist.get_rank() and dict(s.metrics)),
    ),
    "skip, given up": (MANY, dict(skips=True, retries=2)),
    "rollback": (SOME, dict(on_nonfinite="rollback")),
    "rollback, accumulated": (SOME, dict(on_nonfinite="rollback", accumulate=4)),
    "rollback, to a limit": (SOME, dict(on_nonfinite="rollback", max_steps=15)),
    "rollback, given up": (MANY, dict(on_nonfinite="rollback", retries=2)),
}


def all_cases(root):
    like_a_gpu = mock.patch.object(all_reduce, "_MOST_BYTES_SENT", 0)  # which is for CPU tensors
    with mock.patch.object(_loop, "_FLUSH_STEPS", 8), like_a_gpu:
        reads = {
            (policy, wrap): steps_that_read(root / f"{policy}{wrap}", policy, 1 + wrap, wrap)
            for policy in POLICIES
            for wrap in (False, True)
        }
    stories = {}
    for name, (values, options) in STORIES.items():
        at_once = story(root / "story", values, **options)
        with standing_in():
            stories[name] = at_once, story(root / "story", values, **options)
    return reads, stories


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("deferred")
    return ranks.results(2, all_cases, root, scratch=root)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "DDP, accumulated"])
def test_no_rank_reads_between_log_steps(outcomes, policy, wrap):
    for reads, _ in outcomes:
        assert reads[policy, wrap] == [1, 8, 10, 16, 20]


@pytest.mark.parametrize("name", STORIES)
def test_reading_late_changes_nothing_on_any_rank(outcomes, name):
    for _, stories in outcomes:
        (words, tensors, _), (late_words, late_tensors, _) = stories[name]
        assert late_words == words
        assert_same_bits(late_tensors, tensors)
    if "calm" not in name:
        assert "on rank 1" in outcomes[0][1][name][1][0]


@pytest.mark.parametrize("name", ["calm", "calm, accumulated", "skip"])
def test_summaries_have_every_steps_mean(outcomes, name):
    (*_, at_once), (*_, late) = outcomes[0][1][name]
    for tag in ("loss", "loss_average", "fit_average"):
        assert repr(late[tag]) == repr(at_once[tag])
    assert dict(at_once["sometimes"]).keys() == dict(late["sometimes"]).keys()
