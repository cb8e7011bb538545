"""Imports and calls graphs with flipped bytes, and with swapped ops, edges and attributes.

Run `python -m tests.fuzz.graphs [seconds] [first seed]`. The tests run a few of the same seeds.
"""

import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.formats.protos.graph import MetaGraphDef
from tests.graph import recorded_graphs as recorded


def damaged(content, draw):
    if draw.random() < 0.2:
        flipped = bytearray(content)
        for _ in range(draw.randint(1, 3)):
            flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        return bytes(flipped)
    meta = MetaGraphDef.FromString(content)
    functions = meta.graph_def.library.function
    nodes = [*meta.graph_def.node, *(node for each in functions for node in each.node_def)]
    for _ in range(draw.randint(1, 4)):
        node, other = draw.choice(nodes), draw.choice(nodes)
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
    return meta.SerializeToString()


class Fuzzer:
    def __init__(self, folder):
        self.folder = Path(folder)

    def runs(self, seed):
        """Whether the damaged graph still runs. Any error but one of ours is raised."""
        draw = random.Random(seed)
        name = draw.choice(recorded.names())
        meta, answer = recorded.unpack(name, self.folder) / "model.meta", recorded.answer(name)
        meta.write_bytes(damaged(meta.read_bytes(), draw))
        inputs = {k: recorded.tensor(v) for k, v in answer["calls"][0]["inputs"].items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                run = sw.graph.import_run(meta)
                repr(run)
                model = run.module(inputs, answer["outputs"])
                # A damaged loop may never end, so those are only planned.
                if not any(node.op == "LoopCond" for node in run._imported.graph):
                    model(**inputs)
        except StepwellError:
            return False
        except ValueError as error:  # the inputs no longer fit
            assert "input" in str(error)  # noqa: PT017
            return False
        return True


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
