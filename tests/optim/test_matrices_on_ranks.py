"""Means and functions of matrices cover the whole parameter, however ranks share it."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import stepwell as sw
from stepwell.optim import _muon
from stepwell.optim._interface import set_replicas
from stepwell.optim.rules import on_matrices
from tests.distributed import ranks
from tests.helpers import assert_same_bits, reference_backend
from tests.kernels.interpreter import interpreted
from tests.optim.cases import give_gradients
from tests.optim.test_rows_and_columns import Custom, Means, Whole, parameters


def compare(kind, mesh, forms, backend=contextlib.nullcontext, steps=3):
    def shard(tensor, places):
        return distribute_tensor(tensor.clone(), mesh, places, src_data_rank=None)

    whole = parameters([shape for shape, _ in forms])
    parts = [shard(param, places) for param, (_, places) in zip(whole, forms, strict=True)]
    alone, sharded = (kind(params, clip_norm=5.0, skip_nonfinite=True) for params in (whole, parts))
    for step in range(steps):
        give_gradients(alone, step, gaps=step == 2)
        if step == 1:
            whole[0].grad[0, 0] = torch.nan
        for param, part in zip(whole, parts, strict=True):
            part.grad = None if param.grad is None else shard(param.grad, part.placements)
        with reference_backend():
            alone.step()
        with backend():
            sharded.load_state_dict(sharded.state_dict())
            sharded.step()
    for param, part in zip(whole, parts, strict=True):
        slots = {k: v.full_tensor() if v.dim() else v for k, v in sharded.state[part].items()}
        assert_close((part.full_tensor(), slots), (param, alone.state[param]))


def matrices_seen(params, replicas=None):
    """How many this rank's function was given."""
    counts = []

    def transposed(matrices):
        counts.append(len(matrices))
        return matrices.mT

    class Transposing(Custom):
        def rule(self, w, g, s, h):
            return on_matrices(transposed, g)

    optimizer = Transposing(params)
    set_replicas(optimizer, replicas)
    for param in params:
        param.grad = param.clone()
    optimizer.step()
    for param in params:
        found = [each.full_tensor() if replicas is None else each for each in (param, param.grad)]
        assert found[0].equal(found[1].T)
    return sum(counts)


def on_four_ranks():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    rows = [((7, 5), [Shard(0)])] * 2 + [((2, 6), [Shard(0)])]  # uneven, and with empty shards
    others = [((5, 7), [Shard(1)]), ((3, 4), [Replicate()]), ((5, 2, 3), [Shard(0)])]
    twice = [
        ((5, 3), [Replicate(), Shard(0)]),
        ((5, 3), [Shard(0), Shard(1)]),
        ((8, 3), [_StridedShard(0, split_factor=2), Shard(0)]),
    ]
    for kind in (Means, Whole):
        compare(kind, line, rows + others)
        compare(kind, square, twice)
        compare(kind, line, rows[1:], reference_backend if line.get_rank() else interpreted, 2)

    copies = parameters([(3, 3)] * 7)
    shards = [distribute_tensor(each, line, [Shard(0)], src_data_rank=None) for each in copies]
    return matrices_seen(shards), matrices_seen(copies, line.get_group())


def test_ranks_match_one_process_and_work_on_each_matrix_once(tmp_path):
    assert ranks.results(4, on_four_ranks, scratch=tmp_path) == [(2, 2), (2, 2), (2, 2), (1, 1)]


def trained(name, wrap, folder, steps, rows=slice(None)):
    """The weights after a session of `steps` in all, and how many matrices it orthogonalised."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(4)), nn.Linear(7, 1))
    batch, wrapped = torch.randn(8, 7)[rows], wrap(model)
    if name == "Muon":
        groups = sw.optim.muon_groups(wrapped)
        optimizer = sw.optim.Muon(groups, 0.01, ns_dtype=torch.float32, clip_norm=0.1)
    else:
        optimizer = getattr(sw.optim, name)(wrapped.parameters(), clip_norm=0.1)
    with (
        mock.patch.object(_muon, "orthogonalised", wraps=_muon.orthogonalised) as calls,
        sw.Session(
            folder, model=wrapped, optimizer=optimizer, data=[batch], max_steps=steps
        ) as session,
    ):
        for batch in session:
            session.minimize(wrapped(batch).square().mean())
    weights = [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]
    return weights, sum(len(call.args[0]) for call in calls.call_args_list)


RUNS = [("Muon", "replicate"), ("Muon", "shard"), ("Adafactor", "shard")]


def in_sessions(folder):
    own = slice(torch.distributed.get_rank(), None, 2)
    results = []
    for name, way in RUNS:
        run = functools.partial(trained, name, getattr(sw.distributed, way), rows=own)
        run(folder / name / way, 2)
        resumed, whole = run(folder / name / way, 3), run(None, 3)
        assert_same_bits(resumed[0], whole[0])
        results.append(([weight.tolist() for weight in whole[0]], whole[1]))
    return results


@pytest.mark.filterwarnings("ignore:The data may not resume")  # it has only one batch
def test_sessions_on_two_ranks_match_one_process_and_resume_in_it(tmp_path):
    torch.set_num_threads(1)  # as on the ranks
    first, _ = ranks.results(2, in_sessions, tmp_path, scratch=tmp_path)
    for (name, way), (weights, matrices) in zip(RUNS, first, strict=True):
        expected, all_matrices = trained(name, lambda model: model, None, 3)
        assert_close(list(map(torch.tensor, weights)), expected, rtol=1e-4, atol=1e-4)
        assert 2 * matrices == all_matrices
        resumed, _ = trained(name, lambda model: model, tmp_path / name / way, 4)
        assert_close(resumed, trained(name, lambda model: model, None, 4)[0], rtol=1e-4, atol=1e-4)
