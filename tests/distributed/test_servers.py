"""Sessions on two real servers. The workers are threads of a third process, to save its starts."""

import contextlib
import ipaddress
import shutil
import socket
import time

import psutil
import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.errors import ClusterError, StepwellError
from tests.distributed import servers
from tests.distributed.servers import BATCH, Model, batches, in_threads, worker
from tests.session import processes

SCHEDULE = sw.schedules.cosine_decay(0.1, 12)


def lars(model):
    return sw.optim.LARS(model.named_parameters(), SCHEDULE, eta=0.1, clip_norm=0.5)


def adam(model):
    groups = [  # the last layer is frozen, so must come from the chief
        dict(params=[model.table.weight], grad_multiplier=3.0),
        dict(params=model.head[0].parameters()),
    ]
    optimizer = sw.optim.Adam(
        groups, SCHEDULE, clip_norm=0.5, ema_decay=0.8, skip_nonfinite=True, track_updates=True
    )
    optimizer.set_mask(model.table.weight, torch.arange(33).view(11, 3) % 4 > 0)
    return optimizer


def sgd(model):
    return sw.optim.SGD(model.parameters(), SCHEDULE)


def row_wise(model):
    return sw.optim.Adagrad(model.parameters(), SCHEDULE, row_wise=True)


class Steps(sw.hooks.PeriodicHook):
    def __init__(self, period):
        super().__init__(every_steps=period)
        self.seen, self.fired = [0], []

    def after_step(self, session):
        self.seen.append(session.step)
        super().after_step(session)

    def fire(self, session):
        self.fired.append(session.step)


def train(model, optimizer, data, folder=None, pause=0, **options):
    with sw.Session(
        folder, model=model, optimizer=optimizer, data=data, progress=False, **options
    ) as session:
        for batch in session:
            time.sleep(pause)
            session.minimize(model(*batch))
    return session.step


def state(model, optimizer):
    saved = optimizer.state_dict()
    own = {key: saved["stepwell"][key] for key in ("steps", "skipped_steps", "averages")}
    return dict(model=model.state_dict(), slots=saved["state"], **own)


def data_for(make):
    data = batches()
    if make is adam:
        data[5][1][-1] = torch.nan  # in the second worker's half
    return data


def synchronous(cluster, folder, make, placement):
    def run(rank):
        optimizer = make(model := Model(seed=rank))
        worker(cluster, rank, model, optimizer, aggregate=2, placement=placement)
        part = slice(rank * BATCH, (rank + 1) * BATCH)
        data = [(ids[part], targets[part]) for ids, targets in data_for(make)]
        train(model, optimizer, data, folder, max_steps=12, save_steps=5)
        return state(model, optimizer)

    return in_threads(2, run)


class Crash(sw.Hook):
    def after_step(self, session):
        if session.step >= 10:
            raise InterruptedError


def asynchronous(cluster, folder):
    def run(rank, *hooks):
        optimizer, hook = sgd(model := Model()), Steps(10)
        worker(cluster, rank, model, optimizer)
        hooks = [hook, *hooks, sw.hooks.Summaries(every_steps=10)]
        pause = 0.002 if rank else 0.05
        step = train(model, optimizer, batches(), folder, pause, max_steps=60, hooks=hooks)
        return dict(step=step, seen=hook.seen, fired=hook.fired, **state(model, optimizer))

    def crash_and_rejoin(rank):
        if rank == 1:
            with pytest.raises(InterruptedError):
                run(rank, Crash())
        return run(rank)

    return in_threads(2, crash_and_rejoin)


def quorum(cluster, lengths, late=None):
    """Worker r's gradient is always 10**r, so the weight tells whose were used."""

    def run(rank):
        model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
        optimizer, seen = sw.optim.SGD(model.parameters(), 1.0), []
        replica = worker(cluster, rank, model, optimizer, aggregate=3)
        data = range(lengths[rank])
        with sw.Session(model=model, optimizer=optimizer, data=data, epochs=1, progress=False) as s:
            for _ in s:
                before = model.weight.item()
                while rank == late and not replica._link._direct("snapshot", False)[0].step:
                    time.sleep(0.01)
                s.minimize(model.weight.sum() * 10**rank)
                seen.append(before - model.weight.item())
        return dict(changes=seen, dropped=replica.dropped_gradients)

    return in_threads(4, run)


def failure(cluster, rank, model=None, body=lambda model, optimizer: None, **options):
    optimizer = sgd(model := model or Model())
    worker(cluster, rank, model, optimizer, **options)
    try:
        with sw.Session(model=model, optimizer=optimizer, data=batches(), progress=False) as s:
            body(model, optimizer)
            for batch in s:
                s.minimize(model(*batch))
    except (StepwellError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def failures(cluster):
    def dense(model, optimizer):
        model.table.weight.sum().backward()
        optimizer.step()

    nobody = servers.cluster_of(1, 1)
    found = dict(
        server=failure(nobody, 0, timeout=0.2).replace(nobody["ps"][0], "ADDRESS"),
        chief=failure(cluster, 1, aggregate=2, timeout=0.2),
        worker=failure(cluster, 0, aggregate=2, timeout=0.5),
        mask=failure(cluster, 0, body=lambda model, o: o.set_mask(model.table.weight, None)),
        dense=failure(cluster, 0, body=dense),
    )
    return found | dict(model=failure(cluster, 1, Model().double()))


def all_cases(clusters, scratch):
    lars_on, adam_on, free, backed_up, shrinking, failing = clusters
    outcomes = dict(
        lars=synchronous(lars_on, scratch / "lars", lars, "round_robin"),
        adam=synchronous(adam_on, scratch / "adam", adam, "by_size"),
        asynchronous=asynchronous(free, scratch / "asynchronous"),
        backup=quorum(backed_up, [2, 2, 2, 1], late=3),
        shrinking=quorum(shrinking, [8, 8, 1, 1]),
    )
    for outcome in outcomes.values():
        for error in (each for each in outcome if isinstance(each, BaseException)):
            raise error
    return dict(outcomes, failures=failures(failing), listening=listening(psutil.Process().pid))


def listening(pid):
    return [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("servers")
    counts = [2, 2, 2, 4, 4, 2]
    addresses = servers.cluster_of(2 * len(counts), 4)
    clusters = [
        dict(ps=addresses["ps"][2 * n : 2 * n + 2], worker=addresses["worker"][:count])
        for n, count in enumerate(counts)
    ]
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(
                processes.started(servers.serve_for_ever, clusters, task, result=scratch / "none")
            )
            for task in range(2)
        ]
        results = processes.finished(all_cases, clusters, scratch, result=scratch / "result")
        results["listening"] += [ip for each in started for ip in listening(each.pid)]
    return results | dict(scratch=scratch)


@pytest.mark.parametrize("make", [lars, adam])
def test_two_replicas_match_one_process_at_twice_the_batch(ran, make):
    optimizer = make(model := Model())
    train(model, optimizer, data_for(make), max_steps=12)
    chief, other = ran[make.__name__]
    torch.testing.assert_close(chief, state(model, optimizer))
    torch.testing.assert_close(other["model"], chief["model"], rtol=0, atol=0)
    assert chief["skipped_steps"] == (make is adam)


@pytest.mark.parametrize(("name", "make"), [("adam", adam), ("asynchronous", sgd)])
@pytest.mark.filterwarnings("ignore:The number of threads", "ignore:.*number of ranks")
def test_the_checkpoint_opens_in_one_process(ran, name, make, tmp_path):
    optimizer, chief = make(model := Model(seed=5)), ran[name][0]
    folder = shutil.copytree(ran["scratch"] / name, tmp_path / name)
    step = train(model, optimizer, batches(), folder, max_steps=0)
    found = state(model, optimizer)
    assert step == chief["steps"]
    torch.testing.assert_close(found, {key: chief[key] for key in found}, rtol=0, atol=0)


def test_asynchronous_workers_share_one_count_and_hooks_fire_on_crossing(ran):
    chief, other = ran["asynchronous"]
    assert (chief["step"], chief["steps"], other["step"]) == (60, 60, 60)
    pairs = list(zip(chief["seen"], chief["seen"][1:], strict=False))
    assert any(after - before > 1 for before, after in pairs)
    assert chief["fired"] == [after for before, after in pairs if after // 10 > before // 10]


def test_a_lost_worker_rejoins_and_nobody_goes_back(ran):
    chief, other = ran["asynchronous"]
    assert other["seen"][1] > 10
    assert chief["seen"] == sorted(chief["seen"])


def test_only_the_chief_writes_summaries(ran):
    (file,) = (ran["scratch"] / "asynchronous").rglob("events.*")
    events = sw.summary.summary_iterator(file)
    steps = {event.step for event in events for value in event.summary.value if value.tag == "loss"}
    assert steps >= set(ran["asynchronous"][0]["fired"][:-1])


def test_a_late_gradient_is_dropped(ran):
    prompt = ran["backup"][:3]
    assert [each["changes"] for each in prompt] == [pytest.approx([111 / 3] * 2)] * 3
    assert [each["dropped"] for each in ran["backup"]] == [0, 0, 0, 1]


def test_the_quorum_shrinks_when_two_of_four_finish(ran):
    assert ran["shrinking"][0]["changes"][3] == pytest.approx(11 / 2)


def test_each_wait_ends_and_names_who_is_missing(ran):
    found = ran["failures"]
    assert found["server"] == "ClusterError: Waited 0.2 s for ps 0 at ADDRESS to start"
    assert found["chief"].startswith("ClusterError: Waited 0.2 s for the chief, worker 0")
    assert found["worker"] == "ClusterError: Waited 0.5 s for the gradients of step 1 from worker 1"


def test_what_would_go_wrong_in_silence_is_refused(ran):
    found = ran["failures"]
    assert "set_mask() would not reach the servers" in found["mask"]
    assert "table.weight has a dense gradient" in found["dense"]
    assert "worker 1 has table.weight of torch.float64" in found["model"]


def test_everything_listens_on_loopback(ran):
    assert len(ran["listening"]) == 1 + 2 * (1 + 6)  # an agent each, and a store for each cluster
    assert all(ipaddress.ip_address(ip).is_loopback for ip in ran["listening"])


CLUSTER = dict(ps=["127.0.0.1:1", "127.0.0.1:2"], worker=["127.0.0.1:3", "127.0.0.1:4"])


@pytest.mark.parametrize(
    ("make", "placement", "expected"),
    [
        (sgd, "round_robin", [[0, 1], [0], [1], [0], [1]]),
        (sgd, "by_size", [[0, 1], [0], [1], [1], [1]]),
        (lars, "by_size", [[0], [1], [1], [1], [1]]),  # its norm needs the whole table
        (lambda model: sw.optim.Adafactor(model.parameters()), "by_size", [[0], *[[1]] * 4]),
        (row_wise, "by_size", [[0, 1], [0], [1], [1], [1]]),
        (sgd, lambda name, _: int("bias" in name), [[0], [0], [1], [0], [1]]),
    ],
)
def test_placement(make, placement, expected):
    replica = worker(CLUSTER, 1, model := Model(), make(model), placement=placement)
    assert [[p.server for p in pieces] for pieces in replica._link.layout.pieces] == expected
    assert list(replica.split(range(5))) == [1, 3]


def test_a_split_tables_row_wise_sums_are_joined_again():
    optimizer = row_wise(model := Model())
    model.table(torch.tensor([7, 2, 7])).sum().backward()
    optimizer.step()
    sums = optimizer.state[model.table.weight]["sum"].clone()
    layout = worker(CLUSTER, 0, model, optimizer)._link.layout
    layout.take([layout.parts_for(server) for server in range(2)])
    assert optimizer.state[model.table.weight]["sum"].equal(sums)


def test_only_the_rows_in_use_are_sent():
    replica = worker(CLUSTER, 0, model := Model(), sgd(model))
    model.table(torch.tensor([7, 2, 7])).sum().backward()
    layout, gradients = replica._link.layout, [param.grad for param in model.parameters()]
    with pytest.raises(ValueError, match="rows that were never fetched"):
        layout.deal(gradients)
    layout.fetched[0][[2, 7]] = True
    shares = layout.deal(gradients)
    rows = [(share[0].indices.tolist(), share[0].values.tolist()) for share in shares]
    assert rows == [([[1]], [[1, 1, 1]]), ([[3]], [[2, 2, 2]])]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda m: torch.optim.SGD(m.parameters()), {}, "only stepwell's optimizers"),
        (lambda m: sw.optim.SGD(m.parameters(), lambda step: 1), {}, "cannot be pickled"),
        (lambda m: sw.optim.SGD(m.parameters(), gradient_noise=1), {}, "gradient_noise"),
        (sgd, dict(aggregate=3), "aggregate must be at most 2"),
        (sgd, dict(placement="size"), "placement must be one of"),
        (sgd, dict(placement=lambda *_: 2), "chose server 2, but there are only 2"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        worker(CLUSTER, 0, model := Model(), make(model), **options)


def test_an_address_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"Cannot listen at {address}"):
            sw.distributed.Server(dict(ps=[address]))
