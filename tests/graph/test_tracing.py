"""An imported model leaves as ordinary PyTorch: exported, as ONNX, or compiled."""

import copy

import onnxruntime
import pytest
import torch

import stepwell as sw
from stepwell.errors import GraphError
from tests.graph.public_models import assert_matches, values
from tests.graph.recorded_graphs import constant, node, placeholder, run_of
from tests.graph.recorded_models import answer, assert_close, saved_model
from tests.public_files import expected, public_case

# torch's exporters and its compiler use parts of torch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
FREE = {0: torch.export.Dim("batch")}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def signature(case):
    folder = saved_model(case)
    return sw.graph.import_run(folder).signature().eval(), answer(folder, "input")


def repeated(x, times):
    return torch.cat([x] * times)


def in_onnxruntime(model, x, path):
    torch.onnx.export(model, (x,), path, dynamic_shapes=(FREE,), verbose=False)
    session = onnxruntime.InferenceSession(path)
    (name,) = (each.name for each in session.get_inputs())
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


@pytest.mark.parametrize("case", ["2.15/dropout", "2.0/tuned"], ids=["MLP", "CNN"])
def test_onnxruntime_gives_tensorflows_outputs_at_any_batch_size(case, tmp_path):
    (model, inputs), (wanted,) = signature(case), answer(saved_model(case), "output").values()
    exported = in_onnxruntime(model, inputs["x"], tmp_path / "model.onnx")
    torch.testing.assert_close(exported(inputs["x"][:1]), wanted[:1])
    torch.testing.assert_close(exported(repeated(inputs["x"], 3)), repeated(wanted, 3))


def test_a_frozen_graph_in_onnxruntime(tmp_path):
    case = public_case("models", "pb-fsrcnn")
    (check,) = expected(case)["checks"]
    (x,), (wanted,) = values(case, check["inputs"]).values(), check["outputs"].values()
    model = sw.graph.import_run(case).module(check["inputs"], check["outputs"]).eval()
    exported = in_onnxruntime(model, repeated(x, 2), tmp_path / "model.onnx")
    for size in (1, 3):
        for each in exported(repeated(x, size)).split(1):
            assert_matches(each, case, wanted, 2e-4)


@pytest.mark.parametrize("case", ["2.15/two_heads", "2.15/recurrent", "current/gradients"])
def test_an_exported_program_takes_keywords_and_a_free_batch(case):
    (model, inputs), wanted = signature(case), answer(saved_model(case), "output")
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, FREE))
    outputs = exported.module()(**{key: repeated(x, 3) for key, x in inputs.items()})
    assert_close(outputs, {key: repeated(y, 3) for key, y in wanted.items()})


def test_a_compiled_module_is_one_graph_and_trains_as_the_plain_one():
    model, inputs = signature("2.15/tuned")
    twin = copy.deepcopy(model.train())
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (1, 2):
        for each in (model, compiled):
            each(x=repeated(inputs["x"], size))["y"].square().sum().backward()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(*({k: p.grad for k, p in each.named_parameters()} for each in (twin, model)))
    assert_close(compiled.eval()(**inputs), model.eval()(**inputs))


@pytest.mark.parametrize("case", ["current/gradients", "current/text"])
def test_what_cannot_be_traced_runs_as_usual_under_compile(case):
    (model, inputs), folder = signature(case), saved_model(case)
    outputs = torch.compile(model, backend="aot_eager")(**inputs)
    assert_close(outputs, answer(folder, "output"))
    sum(y.square().sum() for y in outputs.values() if y.requires_grad).backward()
    assert_close({k: p.grad for k, p in model.named_parameters()}, answer(folder, "gradient"), 1e-4)


def branching():
    choice = node("choice", "Switch", "x", "flag")
    sides = node("no", "Neg", "choice"), node("yes", "Square", "choice:1")
    graph = placeholder("x"), placeholder("flag", "DT_BOOL"), choice, *sides
    return run_of(*graph, node("y", "Merge", "no", "yes")).module(["x", "flag"], "y")


def test_a_flag_that_is_a_plain_value_chooses_its_branch():
    model, x = branching(), torch.tensor([2.0, 3.0])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for flag, wanted in ((True, x * x), (False, -x)):
        assert torch.equal(torch.export.export(model, (x, flag)).module()(x, flag), wanted)
        assert torch.equal(compiled(x, flag), wanted)


def test_a_branch_on_data_is_named_by_export_and_left_out_by_compile():
    model, x = branching(), torch.tensor([2.0, 3.0])
    with pytest.raises(GraphError, match=r"In choice \(Switch\): .* depends on the data"):
        torch.export.export(model, (x, torch.tensor(True)))
    compiled = torch.compile(model, backend="aot_eager")
    assert torch.equal(compiled(x, torch.tensor(False)), -x)
    assert torch.equal(compiled(x, torch.tensor(True)), x * x)


def test_sizes_stay_free_through_arithmetic():
    sizes = node("sizes", "Shape", "x"), constant("axis", 0, kind="int")
    count = node("count", "Prod", "sizes", "axis"), constant("two", 2, kind="int")
    shape = node("half", "FloorDiv", "count", "two"), node("shape", "Pack", "half", "two")
    as_data = node("total", "Cast", "count", DstT="type: DT_FLOAT")
    ends = node("pairs", "Reshape", "x", "shape"), node("y", "RealDiv", "pairs", "total")
    model = run_of(placeholder("x"), *sizes, *count, *shape, as_data, *ends).module("x", "y")
    exported = torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=(FREE,)).module()
    assert torch.equal(exported(torch.ones(5, 4)), torch.full((10, 2), 1 / 20))


def test_a_dilated_convolutions_blocks_keep_the_batch_free():
    given = constant("block", 2, [1], "int"), constant("margins", 1, [1, 2], "int")
    there = node("blocks", "SpaceToBatchND", "x", "block", "margins")
    back = node("y", "BatchToSpaceND", "blocks", "block", "margins")
    model = run_of(placeholder("x"), *given, there, back).module("x", "y")
    exported = torch.export.export(model, (torch.ones(3, 4, 2),), dynamic_shapes=(FREE,)).module()
    assert torch.equal(exported(x := torch.randn(5, 4, 2)), x)


def test_strings_are_refused_by_export():
    model, _ = signature("current/tables")
    with pytest.raises(GraphError, match="strings or tables cannot be traced"):
        torch.export.export(model, (["cat"],))
