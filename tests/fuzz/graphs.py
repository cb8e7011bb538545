"""Imports and calls graphs with flipped bytes, and with swapped ops, edges and attributes.

A third of the seeds take a plain graph, a third an Estimator or a SavedModel with its paths pointed
at a file outside its folder, and a third one op on strings, Examples, ragged rows or boxes.

Run `python -m tests.fuzz.graphs [seconds] [first seed]`. The tests run a few of the same seeds.
"""

import functools
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.formats.protos.graph import MetaGraphDef, NodeDef, SavedModel
from stepwell.graph._run import run_from
from tests.docs.graph_ops import families
from tests.graph import recorded_graphs as recorded
from tests.graph import recorded_models, recorded_ops

OUTSIDE = "outside.txt"
FAMILIES = {"boxes", "hashing", "parsing", "ragged", "strings"}


def damaged(content, draw, kind=MetaGraphDef):
    if draw.random() < 0.2:
        flipped = bytearray(content)
        for _ in range(draw.randint(1, 3)):
            flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        return bytes(flipped)
    message = kind.FromString(content)
    nodes = _nodes(meta := _meta(message))
    if (objects := meta.object_graph_def).nodes and draw.random() < 0.4:
        lists = [each.bound_inputs for _, each in sorted(objects.concrete_functions.items())]
        if bound := draw.choice(lists):
            bound[draw.randrange(len(bound))] = draw.randint(-1, len(objects.nodes))
        for child in draw.choice(objects.nodes).children:
            child.node_id = draw.randint(-1, len(objects.nodes))
        return message.SerializeToString()
    # A large graph has few of the nodes that a loader reads, so half the time only those are hit.
    read = [
        node for node in nodes if any(word in node.op for word in ("Table", "Dataset", "Parse"))
    ]
    targets = read if read and draw.random() < 0.5 else nodes
    for _ in range(draw.randint(1, 4)):
        node, other = draw.choice(targets), draw.choice(nodes)
        match draw.randrange(5):
            case 0:
                node.op = other.op
            case 1:
                node.input.append(draw.choice(["{}", "^{}", "{}:1"]).format(other.name))
            case 2 if node.input:
                node.input[draw.randrange(len(node.input))] = other.name
            case 3 if node.input:
                del node.input[draw.randrange(len(node.input))]
            case 4 if node.attr and other.attr and node is not other:
                value = other.attr[draw.choice(sorted(other.attr))]
                node.attr[draw.choice(sorted(node.attr))].CopyFrom(value)
    return message.SerializeToString()


def _meta(message):
    return message.meta_graphs[0] if isinstance(message, SavedModel) else message


def _nodes(meta):
    functions = meta.graph_def.library.function
    return [*meta.graph_def.node, *(node for each in functions for node in each.node_def)]


def pointed_at(path, content, kind):
    """The graph with this in the place of each vocabulary's path."""
    meta = _meta(message := kind.FromString(content))
    for asset in meta.asset_file_def:
        asset.filename = path
    for node in _nodes(meta):
        texts = node.attr["value"].tensor.string_val if "value" in node.attr else []
        if any(each.endswith(b".txt") for each in texts):
            texts[:] = [path.encode()]
    return message.SerializeToString()


@functools.cache
def opened_outside():
    """Each time that Python has opened the file outside. An audit hook cannot be taken off."""
    found = []

    def note(event, arguments):
        if event == "open" and str(arguments[0]).endswith(OUTSIDE) and "r" in (arguments[1] or "r"):
            found.append(os.fspath(arguments[0]))

    sys.addaudithook(note)
    return found


class Fuzzer:
    def __init__(self, folder):
        self.folder = Path(folder)

    def runs(self, seed):
        """Whether the damaged graph still runs. Any error but one of ours is raised."""
        attempt = (self._graph, self._model, self._op)[seed % 3]
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        before = len(opened_outside())
        try:
            with warnings.catch_warnings(action="ignore"):
                attempt(random.Random(seed))
        except StepwellError:
            return False
        except (ValueError, TypeError) as error:  # the inputs no longer fit
            if not any(word in str(error) for word in ("input", "feature", "batch")):
                raise
            return False
        finally:
            assert not opened_outside()[before:]
        return True

    def _graph(self, draw):
        name = draw.choice(recorded.names())
        meta = recorded.unpack(name, self.folder / "model") / "model.meta"
        meta.write_bytes(damaged(meta.read_bytes(), draw))
        answer, run = recorded.answer(name), sw.graph.import_run(meta)
        inputs = {k: recorded.tensor(v) for k, v in answer["calls"][0]["inputs"].items()}
        _call(run, run.module(inputs, answer["outputs"]), inputs)

    def _model(self, draw):
        if is_estimator := draw.random() < 0.3:
            source = recorded_models.estimator(draw.choice(recorded_models.ESTIMATORS))
        else:
            source = recorded_models.saved_model(draw.choice(recorded_models.SAVED_MODELS))
        folder = shutil.copytree(source, self.folder / "model")
        (file,) = folder.glob("*.meta" if is_estimator else "saved_model.pb")
        kind, content = MetaGraphDef if is_estimator else SavedModel, file.read_bytes()
        if (vocabularies := sorted(folder.glob("assets/*"))) and draw.random() < 0.5:
            outside = shutil.copy(vocabularies[0], self.folder / OUTSIDE)
            if draw.random() < 0.5:
                (folder / "assets" / OUTSIDE).symlink_to(outside)
            content = pointed_at(draw.choice([str(outside), f"../../{OUTSIDE}"]), content, kind)
        file.write_bytes(damaged(content, draw, kind))
        run = sw.graph.import_run(folder)
        if is_estimator:
            data = sw.data.TFRecordDataset(folder / "records", batch_size=8, features=run.features)
            if run.losses:
                _call(run, run.module(run.features, run.losses), next(iter(data)))
        else:
            model = run.signature().train(draw.random() < 0.5)
            _call(run, model, recorded_models.answer(folder, "input"))

    def _op(self, draw):
        """One of its inputs is another call's, or has other values."""
        cases = recorded_ops.CASES[draw.choice(_ops())]
        inputs, other = (recorded_ops.inputs_of(case) for case in draw.choices(cases, k=2))
        at = draw.randrange(len(inputs))
        if draw.random() < 0.5:
            inputs[at] = draw.choice(other)
        elif isinstance(inputs[at], np.ndarray):
            inputs[at].flat[:] = [draw.randbytes(draw.randrange(9)) for _ in inputs[at].flat]
        else:
            inputs[at] = inputs[at] * draw.choice([-1, 0, 3, 100])
        names = [f"x{place}" for place in range(len(inputs))]
        nodes = (meta := MetaGraphDef()).graph_def.node
        nodes.extend(NodeDef(name=name, op="Placeholder") for name in names)
        nodes.append(recorded_ops.node_of(draw.choice(cases)).proto)
        nodes[-1].name, nodes[-1].input[:] = "y", names
        run_from(meta, None).module(names, "y")(*inputs)


@functools.cache
def _ops():
    found = families()
    return sorted(op for name in FAMILIES for op in found[name] if op in recorded_ops.CASES)


def _call(run, model, inputs):
    repr(run)
    # A damaged loop may never end, so those are only planned.
    if not any(node.op == "LoopCond" for node in run._imported.graph):
        model(**inputs)


def main(seconds=60, first=0):
    with tempfile.TemporaryDirectory() as folder:
        fuzzer, seed, end = Fuzzer(folder), first, time.monotonic() + seconds
        while time.monotonic() < end:
            try:
                fuzzer.runs(seed)
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
            seed += 1
    print(f"{seed - first} damaged graphs, with no fault")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
