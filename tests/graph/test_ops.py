"""Every op gives the answers, refusals and gradients that were recorded from TensorFlow."""

import contextlib

import numpy as np
import pytest
import torch

from stepwell.graph._devices import on_device, placed
from stepwell.graph._files import locate, read_meta_graph
from stepwell.graph._inputs import resolve
from stepwell.graph._ops import table
from stepwell.graph._ports import first_port
from stepwell.graph._roles import Roles
from stepwell.graph._subgraph import Subgraph
from tests.docs.graph_ops import families
from tests.graph import recorded_graphs
from tests.graph.recorded_models import ESTIMATORS, SAVED_MODELS, estimator, saved_model
from tests.graph.recorded_ops import CASES, described, inputs_of, node_of, unpacked
from tests.test_torch_defaults import default_dtype

WITH_STATE = set().union(
    *(families()[each] for each in ("checks", "tables", "tensor_arrays", "variables"))
)
NEVER_WAIT = """
    Add ArgMax BatchMatMulV2 BroadcastTo Cast Concat ConcatV2 ExpandDims Fill Gather GatherNd
    GatherV2 MatMul Max Maximum Mean MirrorPad OneHot Pack Pad Pow Prod Rank Reshape ReverseSequence
    ReverseV2 Select Shape ShapeN Size Slice Split SplitV Squeeze StridedSlice Sum Tile TopKV2
    Transpose Unpack
"""
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-11}


def call(node, inputs, device=None):
    function = table.bind(node).function
    results = (on_device(node.op, function, device) if device else function)(*inputs)
    return tuple(results) if isinstance(results, tuple | list) else (results,)


@contextlib.contextmanager
def noted(case):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        error.add_note(f"In {described(case)}")
        raise


def assert_matches(actual, packed, case):
    expected = unpacked(packed)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if isinstance(expected, np.ndarray):
        assert actual.tolist() == expected.tolist()
    elif case.get("values", True):
        tolerance = case.get("tolerance", TOLERANCES.get(expected.dtype.to_real(), 0))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_gradients(case, inputs, results):
    seeds = {int(port): unpacked(seed) for port, seed in case["seeds"].items()}
    seeds = {port: seed for port, seed in seeds.items() if results[port].requires_grad}
    torch.autograd.backward([results[port] for port in seeds], list(seeds.values()))
    for position, expected in case["gradients"].items():
        source = inputs[int(position)]
        actual = torch.zeros_like(source) if source.grad is None else source.grad.to_dense()
        if expected is None:
            assert not actual.any(), f"input {position} has no gradient in TensorFlow"
        else:
            assert_matches(actual, expected, case)


def with_gaps(x):
    """The same values in another layout, as a slice of a transposed tensor has."""
    if isinstance(x, np.ndarray):
        return x.copy("F")
    backwards = list(reversed(range(x.ndim)))
    return torch.stack([x.permute(backwards)] * 2, -1)[..., 0].permute(backwards)


def check(case, *, stripped=False, differentiated=False):
    node, inputs = node_of(case, stripped=stripped), inputs_of(case)
    if not stripped:
        inputs = [with_gaps(each) for each in inputs]
    if "error" in case:
        with pytest.raises((ValueError, IndexError, RuntimeError, ZeroDivisionError)):
            call(node, inputs)
        return
    for position in case["gradients"] if differentiated else ():
        inputs[int(position)].requires_grad_()
    results = call(node, inputs)
    for port, expected in case["outputs"].items():
        assert_matches(results[int(port)], expected, case)
    if differentiated:
        check_gradients(case, inputs, results)
    for given, packed in zip(inputs, case["inputs"], strict=True):
        assert_matches(given, packed, {"tolerance": 0})


@pytest.mark.parametrize("op", sorted(CASES))
def test_op_matches_tensorflow(op):
    for case in CASES[op]:
        with noted(case):
            check(case)
            if case["defaults"] or "gradients" in case:
                check(case, stripped=True, differentiated="gradients" in case)


def test_results_do_not_follow_torchs_defaults():
    for case in (case for cases in CASES.values() for case in cases[:2] if "outputs" in case):
        node, inputs = node_of(case), inputs_of(case)
        with noted(case), torch.device("meta"), default_dtype(torch.float64):
            results = call(node, inputs)
        for port, expected in case["outputs"].items():
            result = results[int(port)]
            assert isinstance(result, np.ndarray) or result.is_cpu, described(case)
            assert result.dtype == unpacked(expected).dtype, described(case)


def test_common_ops_read_no_data_back_from_an_accelerator():
    """The meta device has no values to read. Sizes and axes are int32, and so on the CPU."""
    meta = torch.device("meta")
    for op in NEVER_WAIT.split():
        case = next(case for case in CASES[op] if "outputs" in case)
        inputs = [placed(each, meta, torch.float32) for each in inputs_of(case)]
        results = call(node_of(case), inputs, meta)
        for port, expected in case["outputs"].items():
            assert results[int(port)].shape == unpacked(expected).shape, op
            assert results[int(port)].is_cpu == (op in ("Rank", "Shape", "ShapeN", "Size")), op


def test_every_op_has_a_recorded_answer(tmp_path):
    """One that needs a variable, a handle or an effect round it has that in a whole graph."""
    answered = set(CASES)
    for name in recorded_graphs.names():
        meta = read_meta_graph(str(recorded_graphs.unpack(name, tmp_path) / "model.meta"))
        roles, answer = Roles(meta), recorded_graphs.answer(name)
        outputs, inputs = (
            [resolve(roles.graph, each) for each in names]
            for names in (answer["outputs"], answer["calls"][0]["inputs"])
        )
        subgraph = Subgraph(roles, outputs, inputs)
        subgraph.add_updates()
        answered |= WITH_STATE.intersection(node.op for node in subgraph.nodes.values())
    for folder in [*map(estimator, ESTIMATORS[-4:]), *map(saved_model, SAVED_MODELS[-2:])]:
        roles = Roles(read_meta_graph(locate(folder)[0]))
        answered |= WITH_STATE.intersection(node.op for node in roles.graph)
    ours = {op for ops in families().values() for op in ops}
    assert len(ours) > 300
    assert ours - answered == set()


def test_an_ops_outputs_are_found_by_name_where_a_file_does_not_describe_it():
    for op, cases in CASES.items():
        for case in (case for case in cases if "outputs" in case):
            node, count = node_of(case).proto, len(case["outputs"])
            ports = [first_port(node, name, {}) for name in case.get("names", ())]
            assert ports == sorted(ports), op
            if len(ports) == count and "Parse" not in op:
                assert ports == list(range(count)), op
            if count > 1 and first_port(node, "no such output", {}) is not None:
                assert op in (
                    "ConcatOffset",
                    "DynamicPartition",
                    "ShapeN",
                    "Split",
                    "SplitV",
                    "Unpack",
                )


def test_two_families_cannot_enter_one_op():
    before = table.table()["Relu"]
    with pytest.raises(ValueError, match="Relu is in the table already"):
        table.op("Relu")(torch.tanh)
    assert table.table()["Relu"] == before
