"""A graph from a stranger computes, or gives a GraphError, and does nothing else."""

import re
import types

import psutil
import pytest

from stepwell._filesystem import read_bytes
from stepwell.errors import GraphError
from stepwell.graph._ops.table import table
from tests.fuzz import graphs as fuzz
from tests.graph.recorded_graphs import constant, node, placeholder, run_of


def test_no_op_touches_files_or_python():
    forbidden = r"File|PyFunc|Save|Restore|Reader|Dataset|Summary|Checkpoint|ImmutableConst|Debug"
    assert not [name for name in table() if re.search(forbidden, name)]


@pytest.mark.parametrize("name", ["x)\nraise SystemExit #", "_modules", "forward", "a.b", "'\"{0}"])
def test_names_never_become_code(name):
    variable = node(name, "VariableV2", dtype="type: DT_FLOAT", shape="shape {}")
    start = node(f"{name}/Assign", "Assign", name, "two")
    model = run_of(variable, start, constant("two", 2), node("y", "Neg", name)).module([], "y")
    assert model() == -2
    assert len(model.state_dict()) == 1
    assert all(name not in program.source for program in model._programs.values())


def recursive_library():
    body = 'node_def { name: "n" op: "f" } node_def { name: "m" op: "f" }'
    return f'library {{ function {{ signature {{ name: "f" }} {body} }} }}'


@pytest.mark.parametrize(
    ("message", "nodes"),
    [
        ("cycle through", [node("y", "Neg", "z"), node("z", "Neg", "y")]),
        ("cycle through", [node("y", "Identity", "y")]),
        ("not in the graph", [node("y", "Neg", "z")]),
        ("two nodes named", [placeholder("y"), placeholder("y")]),
        ("cannot have 0 inputs", [node("y", "Identity")]),
        ("in no while loop", [constant("k", 1), node("y", "Exit", "k")]),
        ("0 conditions", [constant("k", 1), node("e", "Enter", "k"), node("y", "Exit", "e")]),
        ("cannot have the shape", [constant("y", 1, [2**29 + 1])]),
        ("cannot have the shape", [constant("y", 1, [1] * 1000)]),
        ("without end", [node("y", "f"), recursive_library()]),
    ],
)
def test_malformed_graphs(message, nodes):
    with pytest.raises(GraphError, match=message):
        run_of(*nodes).module([], "y")()


ONE, SIDE = constant("one", 1), constant("side", 2**20, [2], "int")
TOO_LARGE = {
    "constant": [constant("y", 1, [2**40])],
    "many constants": [
        *(constant(f"k{i}", 1, [2**28]) for i in range(2000)),
        node("y", "AddN", *(f"k{i}" for i in range(2000))),
    ],
    "fill": [ONE, SIDE, node("y", "Fill", "side", "one")],
    "tile": [constant("k", 1, [1, 1]), SIDE, node("y", "Tile", "k", "side")],
    "range": [ONE, constant("far", 1e13), node("y", "Range", "one", "far", "one")],
    "broadcast": [
        constant("row", 1, [1, 2**20]),
        constant("column", 1, [2**20, 1]),
        node("y", "Add", "row", "column"),
    ],
    "variable": [
        SIDE,
        node(
            "y", "VariableV2", dtype="type: DT_FLOAT", shape=f"shape {{ dim {{ size: {2**40} }} }}"
        ),
        node("noise", "RandomUniform", "side", dtype="type: DT_FLOAT"),
        node("y/Assign", "Assign", "y", "noise"),
    ],
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_value_too_large_for_memory_is_refused_before_it_is_made(kind):
    with pytest.raises(GraphError, match="half of this machine's memory") as caught:
        run_of(*TOO_LARGE[kind]).module([], "y")
    assert len(str(caught.value)) < 200


def test_constants_that_fit_one_by_one_share_one_budget(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**20))
    fills = [node(name, "Fill", "side", "one") for name in "ab"]
    run = run_of(ONE, constant("side", 300, [2], "int"), *fills)
    assert run.module([], "a")().shape == (300, 300)
    with pytest.raises(GraphError, match="half of this machine's memory"):
        run.module([], ["a", "b"])


def test_a_long_chain_needs_no_recursion():
    chain = (node(f"n{i + 1}", "Neg", f"n{i}") for i in range(1501))
    assert run_of(placeholder("n0"), *chain).module("n0", "n1501")(2) == -2


def test_fuzzers_first_seeds(tmp_path):
    fuzzer = fuzz.Fuzzer(tmp_path)
    assert {fuzzer.runs(seed) for seed in range(60)} == {True, False}


def test_the_fuzzer_notices_a_file_that_is_read_outside(tmp_path):
    (path := tmp_path / fuzz.OUTSIDE).touch()
    before = len(fuzz.opened_outside())
    read_bytes(str(path))
    assert fuzz.opened_outside()[before:] == [str(path)]
