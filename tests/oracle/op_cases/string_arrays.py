"""The ops for arrays of any type, on strings."""

import numpy as np

from tests.oracle.op_cases import TEXTS, Several, case, texts

GRID, NONE, ONE = TEXTS.reshape(2, 3), texts([]), texts("ü")
INDICES, SHAPE = np.int64([[0, 1], [0, 2], [2, 0]]), np.int64([4, 3])
REPEATS = texts(["é", "", "a", "é", "", "東京"])


def cases():
    for x in (GRID, NONE.reshape(0, 3)):
        for op in ("Shape", "Size", "Rank", "ZerosLike", "StopGradient"):
            yield case(op, x)
        yield case("Reshape", x, [3, -1])
        yield case("ExpandDims", x, 1)
        yield case("Transpose", x, [1, 0])
        yield case("Tile", x, [2, 1])
        yield case("ConcatV2", Several([x, GRID]), 0)
        yield case("Pack", Several([x, x]), axis=1)
        yield case("Unpack", x, num=3, axis=1)
        yield case("Split", 1, x, num_split=3)
        yield case("ReverseV2", x, [1])
        yield case("GatherV2", x, [2, 0, 2], 1)
        yield case("StridedSlice", x, [0, 2], [2, 0], [1, -1])
        for op in ("Equal", "NotEqual", "Add"):
            yield case(op, x, TEXTS[:3])
    yield case("Equal", ONE, ONE)
    yield case("Add", ONE, ONE)
    yield case("Pack", Several([ONE, texts("")]))
    yield case("StridedSlice", TEXTS, [1], [2], [1], shrink_axis_mask=1)
    yield case("Squeeze", ONE.reshape(1, 1))
    yield case("Concat", 0, Several([TEXTS, NONE]))
    yield case("SplitV", TEXTS, [1, -1], 0, num_split=2)
    yield case("Slice", GRID, [1, 1], [1, -1])
    yield case("Fill", [2, 1], ONE)
    yield case("BroadcastTo", TEXTS[:3], [2, 3])
    yield case("Gather", TEXTS, 2)
    yield case("Gather", TEXTS, [6], fails=True)
    yield case("GatherNd", GRID, [[1, 2], [0, 1]])
    yield case("Pad", GRID, [[1, 0], [0, 1]])
    yield case("PadV2", TEXTS, [[1, 1]], ONE)
    yield case("MirrorPad", TEXTS, [[2, 1]], mode="REFLECT")
    yield case("Reverse", GRID, [True, False])
    yield case("Roll", TEXTS, 2, 0)
    yield case("OneHot", [1, -1], 2, ONE, texts(""))
    yield case("Select", [True, False], GRID, GRID[::-1])
    yield case("SelectV2", [True, False, True], GRID, ONE)
    yield case("DynamicPartition", TEXTS, [1, 0, 1, 1, 0, 1], num_partitions=3)
    yield case("DynamicStitch", Several([[2, 0], [1]]), Several([TEXTS[:2], TEXTS[2:3]]))
    yield case("TensorScatterUpdate", TEXTS, [[1]], ONE.reshape(1), release=2)
    for x in (REPEATS, NONE):
        yield case("Unique", x)
        yield case("UniqueWithCounts", x)
        yield case("ListDiff", x, texts(["é", "b"]))
    yield case("DenseToDenseSetOperation", REPEATS.reshape(2, 3), GRID, set_operation="union")
    yield case("SetSize", INDICES, texts(["é", "é", ""]), SHAPE)
    for indices, values in [(INDICES, TEXTS[:3]), (INDICES[:0], NONE)]:
        yield case("SparseToDense", indices, SHAPE, values, ONE)
        yield case("SparseFillEmptyRows", indices, values, SHAPE, ONE)
        yield case("SparseReorder", indices[::-1], values, SHAPE)
        yield case("SparseSlice", indices, values, SHAPE, np.int64([0, 2]), SHAPE)
        both = ([indices, INDICES], [values, TEXTS[3:]], [SHAPE, SHAPE])
        yield case("SparseConcat", *map(Several, both), concat_dim=1)
