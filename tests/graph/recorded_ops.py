"""The calls that tests/oracle/record_ops.py recorded, by op."""

import base64
import gzip
import json
import math
from collections import defaultdict

import numpy as np
import torch

from stepwell.formats.protos.graph import NodeDef
from stepwell.graph._nodes import Node
from tests.oracle import ANSWERS

CASES = defaultdict(list)
for path in sorted((ANSWERS / "ops").glob("*.json.gz")):
    for recorded in json.loads(gzip.decompress(path.read_bytes())):
        CASES[recorded["op"]].append(recorded)
CASES = dict(CASES)


def unpacked(packed):
    name, shape, text = packed
    if name == "string":
        return np.array([base64.b64decode(each) for each in text], object).reshape(shape)
    dtype, data = getattr(torch, name), bytearray(base64.b64decode(text))
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()


def inputs_of(case):
    return [unpacked(each) for each in case["inputs"]]


def node_of(case, *, stripped=False):
    """`stripped` leaves out the attributes that have their default, as older graphs do."""
    proto = NodeDef.FromString(base64.b64decode(case["node"]))
    for name in case["defaults"] if stripped else ():
        del proto.attr[name]
    return Node(proto)


def described(case):
    node = node_of(case)
    attributes = {name: node.get(name) for name in sorted(node.proto.attr)}
    inputs = [x if math.prod(x.shape) <= 12 else (x.dtype, *x.shape) for x in inputs_of(case)]
    return f"{node.op} of {inputs} with {attributes}"
