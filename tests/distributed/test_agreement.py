"""Ranks agree on epochs, metrics, stops, saves and faults. Several cases share their processes."""

import contextlib
import io
import math
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.distributed._control_group import ControlGroup
from stepwell.errors import CheckpointError, ClusterError, NonFiniteError
from stepwell.hook import timer_of
from tests.distributed import ranks
from tests.helpers import assert_same_bits
from tests.session import runs


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def own(*values):
    return values[dist.get_rank()]


def numbers(count):
    return [torch.tensor([float(i + 1), dist.get_rank()]) for i in range(count)]


def train(folder=None, data=None, *, before=None, after=None, optimizer=None, **options):
    """`before(session)` may return a factor for the loss."""
    torch.manual_seed(dist.get_rank())  # the chief's weights must win
    model = nn.Linear(2, 1)
    optimizer = sw.optim.Adam(model.parameters(), 0.01, **optimizer or {})
    data = numbers(10) if data is None else data
    options = dict(model=model, optimizer=optimizer, data=data, progress=False) | options
    seen, ends, said = [], [], io.StringIO()
    with contextlib.redirect_stderr(said), sw.Session(folder, **options) as session:
        for x in session:
            factor = (before and before(session)) or 1
            seen.append(int(x[0]))
            ends += [session.step + 1] * session.epoch_ended
            session.minimize(model(x).square().sum() * factor)
            if after:
                after(session)
    return {
        "step": session.step,
        "epoch": session.epoch,
        "reason": session.stop_reason,
        "weights": torch.cat([model.weight[0], model.bias]).tolist(),
        "metrics": dict(session.metrics),
        "seen": seen,
        "ends": ends,
        "said": said.getvalue(),
    }


def error_of(kind, function, *args, **options):
    with pytest.raises(kind) as caught:
        function(*args, **options)
    return str(caught.value)


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("step-*"))


def uneven(folder):
    def count(_):
        parts = sw.distributed.split(DataLoader(range(1, 18)))
        return sw.distributed.total({"seen": len(parts), "sum": sum(map(int, parts))})

    sized = numbers(own(10, 7))
    train(folder, sized, max_steps=12, epochs=2)
    return {
        "sized": train(None, sized, epochs=2),
        "evaluated": train(
            None, sized, epochs=1, hooks=[sw.hooks.Evaluation(count, every_epochs=1)]
        ),
        "unsized": train(None, Unsized(sized), epochs=2),
        "once": train(None, iter(sized)),
        "short step": train(None, sized, epochs=1, accumulate=4),
        "resumed": train(folder, sized, epochs=2),
    }


def rounds_in_a_hundred_steps(folder):
    start, counts = ControlGroup.start, []
    ControlGroup.start = lambda self, what, *args, **named: (
        counts.append(what) or start(self, what, *args, **named)
    )
    try:
        hooks = [sw.hooks.StopOnFile(), sw.hooks.StopAfter(hours=1), sw.hooks.Throughput()]
        train(folder, numbers(200), max_steps=100, after=lambda s: s.log(x=1), hooks=hooks)
    finally:
        ControlGroup.start = start
    return sum(what.startswith("step") for what in counts), len(counts)


def logging(folder):
    def before(session):
        session.log(early=own(1, 3))

    def after(session):
        session.log(late=own(10, 20) + session.step)
        if session.step == 2:
            session.log(rare=own(0, 1))
            if own(False, True):
                session.log(alone=7)

    lines = []
    hooks = [sw.hooks.Logging(every_steps=4, write=lines.append), sw.hooks.Summaries(every_steps=5)]
    return train(folder, before=before, after=after, max_steps=6, hooks=hooks) | {"lines": lines}


def stops(folder):
    def ask(session):
        if session.step == 3 and own(False, True):
            session.request_stop("rank 1 is tired")

    def score(session):
        session.log(score=own(abs(session.step - 4), 0))

    scores = iter(own([5, 1, 0, 0, 0], [5, 3, 6, 6, 6]))
    evaluation = sw.hooks.Evaluation(lambda _: {"loss": next(scores)}, every_steps=2)
    best = sw.hooks.Checkpointer(every_steps=100, keep=1, keep_best="score")
    early = sw.hooks.EarlyStopping
    return {
        "before": train(before=ask),
        "after": train(after=ask),
        "evaluated": train(hooks=[evaluation, early("eval/loss", patience=2)]),
        "logged": train(folder, after=score, hooks=[early("score", patience=2), best]),
        "kept": steps_in(folder),
    }


def clocks(folder):
    saves = []
    hook = sw.hooks.Checkpointer(
        every_seconds=1000, keep=None, before_save=lambda session: saves.append(session.step)
    )

    def skew(session):
        if session.step == own(2, 6):
            timer_of(hook).fired_time -= 1000

    train(folder, before=skew, max_steps=9, hooks=[hook])
    return saves


def faults(folder):
    def spoil(session):
        return math.nan if own(False, True) and session.batch[0] == 5 else None

    def always(session):
        return math.inf if own(False, True) and session.step > 1 else None

    without = [x for x in numbers(10) if x[0] != 5]
    options = dict(before=spoil, epochs=1)
    return {
        "clean": train(None, without, epochs=1),
        "skip": train(**options, on_nonfinite="skip"),
        "optimizer": train(**options, optimizer=dict(skip_nonfinite=True)),
        "rollback": train(folder, **options, on_nonfinite="rollback", save_steps=3),
        "clean pairs": train(None, numbers(4) + numbers(10)[6:], epochs=1, accumulate=2),
        "pairs": train(**options, on_nonfinite="skip", accumulate=2),
        "stop": error_of(NonFiniteError, train, **options),
        "bounded": error_of(NonFiniteError, train, before=always, on_nonfinite="skip", retries=2),
    }


def own_steps(folder):
    results = []
    for with_closure in (False, True):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(2, 1)
        optimizer = sw.optim.Adam(model.parameters(), 0.01)
        options = dict(model=model, optimizer=optimizer, data=numbers(10), progress=False)
        with sw.Session(**options, max_steps=5) as session:
            for x in session:

                def closure(x=x, model=model):
                    model.zero_grad()
                    model(x).square().sum().backward()

                optimizer.step(closure) if with_closure else (closure(), optimizer.step())
        results.append(torch.cat([model.weight[0], model.bias]).tolist())
    return results, train(max_steps=5)["weights"]


def mistakes(folder):
    lone = own([sw.hooks.Evaluation(lambda _: {}, every_steps=2)], [])
    return {
        "hooks": error_of(ClusterError, train, hooks=lone),
        "limits": error_of(ClusterError, train, max_steps=own(3, 4)),
        "format": error_of(
            CheckpointError, train, folder, hooks=[sw.hooks.Checkpointer(format="tensorflow")]
        ),
        "same data": train(data=[torch.ones(2)], max_steps=2)["said"],
        "solo": train(max_steps=3, hooks=own([sw.hooks.Logging(every_seconds=0)], []))["said"],
        "apart": train(max_steps=own(2, 3), distributed=False)["step"],
    }


def porting(folder):
    results = []
    for wrap in (lambda model: model), sw.distributed.shard:
        runs.seed()
        model = wrap(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)))
        optimizer = sw.optim.Adam(model.parameters(), convention="tensorflow")
        if results:
            sw.porting.load(folder / f"rank{dist.get_rank()}", model, optimizer)
        else:
            model(torch.ones(3)).sum().backward()
            optimizer.step()
            sw.porting.save(folder / f"rank{dist.get_rank()}", model, optimizer)
        tensors = [t for p in model.parameters() for t in (p, optimizer.state[p]["exp_avg"])]
        results.append([(t.full_tensor() if results else t).tolist() for t in tensors])
    return results


def masking(folder):
    model = sw.distributed.shard(nn.Linear(2, 3, bias=False))
    before, optimizer = model.weight.full_tensor(), sw.optim.SGD(model.parameters(), 1.0)
    optimizer.set_mask(model.weight, torch.eye(3, 2))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return (model.weight.full_tensor() != before).tolist()


CASES = [uneven, rounds_in_a_hundred_steps, logging, stops, clocks, faults, own_steps, mistakes]
CASES += [porting, masking]


def all_cases(root):
    return {case.__name__: case(root / case.__name__) for case in CASES}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(root):
    chief, other = ranks.results(2, all_cases, root, scratch=root)
    return {name: (chief[name], other[name]) for name in chief}


def agreed(pair, case):
    chief, other = (each[case] for each in pair)
    for key in ("step", "epoch", "reason", "weights", "metrics", "ends"):
        assert chief[key] == other[key], key
    return chief


@pytest.mark.parametrize(("case", "ends"), [("sized", [10, 20]), ("unsized", [11])])
def test_an_epoch_lasts_until_the_rank_with_most_batches_is_through(outcomes, case, ends):
    result = agreed(outcomes["uneven"], case)
    assert (result["step"], result["epoch"], result["ends"]) == (20, 2, ends)
    assert result["seen"] == [*range(1, 11)] * 2
    assert outcomes["uneven"][1][case]["seen"] == ([*range(1, 8)] * 3)[:20]


def test_an_evaluation_of_uneven_parts_counts_each_record_once(outcomes):
    metrics = agreed(outcomes["uneven"], "evaluated")["metrics"]
    assert (metrics["eval/seen"], metrics["eval/sum"]) == (17, 153)


def test_uneven_ranks_resume_exactly_and_finish_a_short_step(outcomes):
    pair = outcomes["uneven"]
    assert agreed(pair, "resumed")["weights"] == agreed(pair, "sized")["weights"]
    assert agreed(pair, "short step")["step"] == 3


def test_iterators_end_with_the_shortest_and_say_so(outcomes):
    result = agreed(outcomes["uneven"], "once")
    assert (result["step"], result["epoch"]) == (7, 1)
    assert "Rank 0 had batches left" in result["said"]


def test_a_usual_step_has_one_vote_and_no_other_round(outcomes):
    votes, rounds = outcomes["rounds_in_a_hundred_steps"][0]
    assert votes == 100
    assert rounds < 125


def test_metrics_are_means_and_only_the_chief_writes_them(outcomes, root):
    chief, other = outcomes["logging"]
    assert chief["metrics"] == other["metrics"]
    assert chief["metrics"] | {"loss": 0} == dict(early=2, loss=0, late=20, rare=0.5, alone=7)
    assert "late 18" in chief["lines"][0]
    assert other["lines"] == []
    assert len(list((root / "logging").glob("events.*"))) == 1
    written = {
        (value.tag, event.step): value.simple_value
        for file in (root / "logging").glob("events.*")
        for event in sw.v1.summary_iterator(file)
        for value in event.summary.value
    }
    wanted = {("late", 1): 15, ("late", 5): 19, ("rare", 3): 0.5, ("alone", 3): 7}
    assert wanted.items() <= written.items()


def test_one_rank_can_stop_all(outcomes):
    before, after = (agreed(outcomes["stops"], case) for case in ("before", "after"))
    assert (before["step"], after["step"]) == (4, 5)
    assert before["reason"] == after["reason"] == "rank 1 is tired"


def test_early_stopping_and_the_best_checkpoint_follow_the_mean(outcomes):
    assert agreed(outcomes["stops"], "evaluated")["step"] == 8
    assert agreed(outcomes["stops"], "logged")["step"] == 7
    assert outcomes["stops"][0]["kept"] == [5, 7]


def test_all_save_when_any_clock_says_so(outcomes):
    assert outcomes["clocks"] == ([3, 7, 9], [3, 7, 9])


@pytest.mark.parametrize("policy", ["skip", "optimizer", "rollback"])
def test_a_nan_on_one_rank_leaves_no_trace_on_any(outcomes, policy):
    result = agreed(outcomes["faults"], policy)
    assert result["weights"] == agreed(outcomes["faults"], "clean")["weights"]
    assert "The loss is nan in step 5 on rank 1" in result["said"]
    assert outcomes["faults"][1][policy]["said"] == ""


def test_a_nan_in_an_early_batch_spoils_its_step_alone(outcomes):
    pair = outcomes["faults"]
    assert agreed(pair, "pairs")["weights"] == agreed(pair, "clean pairs")["weights"]


def test_all_ranks_give_up_together(outcomes):
    for rank in outcomes["faults"]:
        assert "in step 5 on rank 1" in rank["stop"]
        assert "inf in step 5 on rank 1. Giving up after 3 faults" in rank["bounded"]


def test_gradients_are_averaged_for_those_who_step_themselves(outcomes):
    expected = outcomes["own_steps"][0][1]
    assert outcomes["own_steps"] == (([expected] * 2, expected),) * 2


def test_ranks_that_differ_are_told_how(outcomes):
    chief, other = outcomes["mistakes"]
    for rank in chief, other:
        assert "Evaluation that another rank lacks" in rank["hooks"]
        assert "StopAtStep that another rank lacks, or has with other" in rank["limits"]
        assert "2 ranks cannot be saved in TensorFlow's format" in rank["format"]
    assert "same first batch" in chief["same data"]
    assert chief["solo"].count("loss") == 3
    assert (chief["apart"], other["apart"]) == (2, 3)


def test_a_tensorflow_checkpoint_loads_into_a_sharded_model(outcomes):
    for whole, sharded in outcomes["porting"]:
        assert sharded == whole


def test_a_sharded_weight_takes_a_whole_mask(outcomes):
    assert outcomes["masking"] == (torch.eye(3, 2).bool().tolist(),) * 2


def classifier(folder, wrap, disturbance=None):
    """With batch norm, dropout, shuffling and random augmentation, each its own on each rank."""
    runs.seed()
    model = runs.network(6, 3)
    trained = sw.distributed.replicate(model) if wrap else model
    torch.manual_seed(dist.get_rank())
    optimizer = sw.optim.AdamW(model.parameters(), 0.01, clip_norm=1.0, ema_decay=0.9)
    workers = int(disturbance == "terminate group" or disturbance == "workers")
    data = sw.distributed.split(DataLoader(runs.Noisy(42), 4, shuffle=True, num_workers=workers))
    options = dict(max_steps=14, save_steps=4, progress=False)
    with sw.Session(folder, model=trained, optimizer=optimizer, data=data, **options) as session:
        for x, y in session:
            if session.step == 9 and dist.get_rank() == 1:
                if disturbance == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif disturbance == "terminate":
                    os.kill(os.getpid(), signal.SIGTERM)
            session.minimize(functional.cross_entropy(trained(x), y))
            if session.step == 8 and dist.get_rank() == 1 and disturbance == "terminate group":
                os.killpg(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
    return runs.outcome(session)


def disturbed(folder, how):
    if how == "kill":
        return error_of(ClusterError, classifier, folder, True, how)
    return classifier(folder, False, how)


def each_to_its_end(root):
    cases = dict(killed=(True,), terminated=(False,), grouped=(False, "workers"))
    return [
        (classifier(root / name, *args), classifier(root / f"{name}-undisturbed", *args))
        for name, args in cases.items()
    ]


def stored_and_fresh(root):
    warnings.filterwarnings("ignore", "The .* was .* saved, and is now")
    return [classifier(folder, True)["losses"] for folder in (root / "stored", None)]


def test_a_stored_run_of_three_ranks_goes_on(tmp_path):
    """Never record this folder again: every later release must open it as it is."""
    shutil.copytree(Path(__file__).with_name("ranks-version-1"), tmp_path / "stored")
    for resumed, fresh in ranks.results(3, stored_and_fresh, tmp_path, scratch=tmp_path):
        # Not the same bits, as it was stored on another machine. Another batch would move far more.
        torch.testing.assert_close(resumed, fresh, rtol=0.02, atol=0)
    assert steps_in(tmp_path / "stored") == [12, 14]


def test_three_ranks_end_with_the_same_bits_after_a_kill_and_after_signals(tmp_path):
    ways = dict(killed="kill", terminated="terminate", grouped="terminate group")
    cases = [(tmp_path / name, how) for name, how in ways.items()]
    killed, *signalled = ranks.side_by_side(3, disturbed, cases, scratch=tmp_path).values()
    assert [each.code for each in killed] == [0, -signal.SIGKILL, 0]
    assert all("Missing: rank 1 " in killed[rank].result for rank in (0, 2))
    for (folder, _), outcomes in zip(cases[1:], signalled, strict=True):
        assert [each.code for each in outcomes] == [128 + signal.SIGTERM] * 3
        assert steps_in(folder) == [4, 8, 10]
    for pairs in ranks.results(3, each_to_its_end, tmp_path, scratch=tmp_path):
        for resumed, undisturbed in pairs:
            assert_same_bits(resumed, undisturbed)
