"""Weights, finishing, hooks' errors and optimizers that divide their work, on two ranks."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stepwell as sw
from stepwell.distributed._gradients import all_reduce
from stepwell.errors import StepwellError
from stepwell.session import _rank_consensus
from tests.device import standing_in
from tests.distributed import ranks
from tests.helpers import assert_same_bits
from tests.session.test_devices import reads_of
from tests.session.test_finishing import At
from tests.session.test_weights import Clip, Losses, batch_of, in_large_batches, loss_of, tagger

# By rank. In the second step rank 0 has nothing, in the third no rank has, and the last is short.
COUNTS = [[1, 12, 0, 0, 0, 0, 5, 0, 3], [7, 0, 2, 9, 0, 0, 0, 4, 11]]
WRAPPERS = {
    "bare": lambda model: model,
    "DDP": sw.distributed.replicate,
    "static DDP": lambda model: sw.distributed.replicate(model, static_graph=True),
    "FSDP2": lambda model: sw.distributed.shard(model, units=nn.Linear),
}


def batches_of(rank):
    return [batch_of(count, 2 * index + rank) for index, count in enumerate(COUNTS[rank])]


def whole(model):
    state = model.state_dict()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def weighted(wrapper, on_device, hooks=(), **options):
    trained = WRAPPERS[wrapper](model := tagger())
    optimizer = sw.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    options |= dict(data=batches_of(dist.get_rank()), epochs=1, accumulate=2, progress=False)
    with (
        standing_in() if on_device else contextlib.nullcontext(),
        sw.Session(model=trained, optimizer=optimizer, hooks=hooks, **options) as session,
        reads_of(session) as reads,
    ):
        for batch in session:
            session.minimize(loss_of(trained, *batch), weight=batch[2].sum())
    return whole(model), session.metrics["loss"], sorted(set(reads.steps))


class Owned(torch.optim.Optimizer):
    """Each rank updates every second parameter and sends it round, as a distributed Muon does."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for index, param in enumerate(self.param_groups[0]["params"]):
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
            if index % 2 == dist.get_rank():
                param.sub_(momentum.mul_(0.9).add_(param.grad), alpha=0.05)
            dist.broadcast(param.data, index % 2)


def zero(params):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # torch's own
        from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, torch.optim.AdamW, lr=0.1)


def train(folder, steps=9, make=torch.optim.Adam, **options):
    model = tagger()
    options |= dict(data=[batch_of(5, dist.get_rank())], max_steps=steps, progress=False)
    with sw.Session(folder, model=model, optimizer=make(model.parameters()), **options) as session:
        for batch in session:
            session.minimize(loss_of(model, *batch))
    return dict(model.state_dict()), session.step, session.finished


def finishing(folder, pause):
    """Rank 1 alone finishes the run, after step 3, at which it may also be paused."""
    finish = At(3 if dist.get_rank() else None, sw.Session.finish)

    class Early(sw.Hook):
        def before_step(self, session):
            if pause and session.step == 2:
                session.request_stop()

    return [train(folder, hooks=[finish, Early()], save_steps=1)[1:] for _ in range(3)]


def failing(folder):
    def fail(_):
        raise MemoryError

    with pytest.raises(MemoryError):
        train(folder, hooks=[At(3, fail)])


def best_step(folder, pause):
    """Only the chief scores. At the pause its score is the best of all."""

    class Score(sw.hooks.PeriodicHook):
        def fire(self, session):
            session.log(score={2: 3, 3: 0, 4: 2}.get(session.step, 5))

    for steps in (3, 9)[not pause :]:
        hooks = [Score(every_steps=2)] * (dist.get_rank() == 0)
        train(folder, steps, hooks=[*hooks, sw.hooks.Checkpointer(keep_best="score")])
    dist.barrier()
    return sw.load_checkpoint(sw.best_checkpoint(folder)).step


def constant_loss():
    trained = sw.distributed.replicate(tagger())
    optimizer = torch.optim.SGD(trained.parameters())
    session = sw.Session(model=trained, optimizer=optimizer, progress=False)
    with pytest.raises(StepwellError, match="pass the model's loss"), session:
        session.run(session.minimize, torch.zeros(()), weight=0)


def all_cases(root):
    found = {}
    for wrapper in WRAPPERS:
        found[wrapper, False] = weighted(wrapper, False, [losses := Losses()])
        found[wrapper, "losses"] = losses.seen
        with mock.patch.object(all_reduce, "_MOST_BYTES_SENT", 0):  # as on a GPU
            found[wrapper, True] = weighted(wrapper, True)
    weighted("DDP", False, [clip := Clip()])
    found["norms"] = clip.norms
    for make in (Owned, zero):
        train(root / make.__name__, 4, make)
        found[make.__name__] = train(root / make.__name__, 9, make), train(None, 9, make)
    found["finishing"] = [finishing(root / f"finishing-{pause}", pause) for pause in (False, True)]
    found["best"] = [best_step(root / f"best-{pause}", pause) for pause in (False, True)]
    constant_loss()
    with mock.patch.object(_rank_consensus, "_FAILURE_SECONDS", 60):
        failing(root / "failing")
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def by_rank(root):
    return ranks.results(2, all_cases, root, scratch=root)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weighted_steps_are_those_of_one_large_batch(by_rank, wrapper, on_device):
    model = tagger()
    steps = [batches_of(0)[i : i + 2] + batches_of(1)[i : i + 2] for i in (0, 2, 6, 8)]
    losses = in_large_batches(model, torch.optim.SGD(model.parameters(), 0.5, 0.9), steps)
    for found in by_rank:
        weights, last_loss, reading_steps = found[wrapper, on_device]
        torch.testing.assert_close(weights, dict(model.state_dict()), rtol=1e-9, atol=1e-9)
        assert last_loss == pytest.approx(losses[-1])
        assert found[wrapper, "losses"] == pytest.approx([*losses[:2], None, *losses[2:]])
        assert not on_device or not {2, 3, 4} & set(reading_steps)


def test_before_update_sees_the_same_gradients_on_all_ranks(by_rank):
    assert len(by_rank[0]["norms"]) == 4
    assert by_rank[0]["norms"] == by_rank[1]["norms"]


@pytest.mark.parametrize("kind", ["Owned", "zero"])
def test_state_that_differs_by_rank_is_saved_by_each(by_rank, kind):
    for found in by_rank:
        resumed, undisturbed = found[kind]
        assert_same_bits(resumed[0], undisturbed[0])


@pytest.mark.filterwarnings("ignore:The number of threads")
def test_such_state_does_not_pass_to_another_number_of_ranks_in_silence(by_rank, root):
    model = tagger()
    with (
        pytest.warns(UserWarning, match="Each of 2 ranks had its own state"),
        sw.Session(
            root / "Owned", model=model, optimizer=Owned(model.parameters()), progress=False
        ),
    ):
        pass


def test_one_rank_finishes_the_run_at_a_step_that_no_pause_moves(by_rank):
    for found in by_rank:
        assert found["finishing"] == [[(4, True)] * 3, [(3, False), (4, True), (4, True)]]


def test_ranks_whose_hooks_all_fail_save_first(by_rank, root):
    assert sw.load_checkpoint(root / "failing").step == 3


def test_what_one_rank_logs_at_a_pause_is_provisional_on_all(by_rank):
    assert by_rank[0]["best"] == [4, 4]
