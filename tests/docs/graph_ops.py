"""Writes the table of ops in docs/tensorflow/graph-ops.md: `python -m tests.docs.graph_ops`."""

import re
from collections import defaultdict
from pathlib import Path

from stepwell.graph import _ops
from stepwell.graph._ops.table import table
from stepwell.graph._ops.variables import WRITES
from stepwell.graph._subgraph import BUILT_IN
from tests.helpers import ROOT

PAGE = ROOT / "docs" / "tensorflow" / "graph-ops.md"
HEAD = "| Family | Ops |\n|---|---|\n"
# Where a file's own name will not do.
TITLES = {
    "blocks": "Blocks of pixels",
    "candidates": "Candidate samplers",
    "cells": "Fused recurrent cells",
    "filling": "Filled tensors",
    "fourier": "Complex numbers and Fourier transforms",
    "normalization": "Normalisation",
    "parsing": "Parsing Examples",
    "quantization": "Quantisation",
    "ragged": "Ragged tensors and counts",
    "sorting": "Sorting and sets",
    "sparse": "Sparse tensors",
    "stateless": "Random, from a seed",
}


def families():
    """The ops of each file, without those that a test has registered."""
    sources = {
        path.stem: path.read_text("utf-8") for path in Path(_ops.__file__).parent.glob("*.py")
    }
    del sources["table"]  # whose docstring registers an op when its example is run
    found = defaultdict(list)
    for name, op in sorted(table().items()):
        module = getattr(op.function, "__module__", None) or "torch"
        if name in WRITES or name.startswith("Resource"):  # some borrow another family's function
            found["variables"].append(name)
        elif module.startswith(_ops.__name__):
            found[module.rpartition(".")[2]].append(name)
        elif module.startswith("torch"):  # one of torch's functions does not know who entered it
            entry = re.compile(rf'(op\(|^    )"(\w+ )*{name}( \w+)*"[:)]', re.MULTILINE)
            for family in filter(lambda each: entry.search(sources[each]), sources):
                found[family].append(name)
    return dict(found)


def page():
    rows = {
        TITLES.get(family, family.replace("_", " ").capitalize()): names
        for family, names in families().items()
    }
    rows["Control flow, inputs and storage"] = sorted(BUILT_IN)
    lines = [f"| {title} | {', '.join(names)} |\n" for title, names in sorted(rows.items())]
    before, _, rest = PAGE.read_text("utf-8").partition(HEAD)
    return before + HEAD + "".join(lines) + re.sub(r"\A(\|.*\n)*", "", rest)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
