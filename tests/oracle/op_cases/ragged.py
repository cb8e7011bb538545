import numpy as np

from tests.oracle.op_cases import TEXTS, Several, case, normal, texts

SPLITS, OUTER, NONE = np.int64([0, 2, 2, 5, 6]), np.int64([0, 3, 3, 4]), np.int64([0, 0])
ROWS = np.int64([0, 0, 2, 2, 2, 3])


def cases():
    for values, default in [(normal(6), 0.5), (TEXTS, texts("é")), (normal(6, 2), 0.0)]:
        rest = list(values.shape[1:])
        for shape in (-1, [-1, 2, *rest], [5, 4, *rest]):
            given = np.int64(shape), values, default
            options = dict(gradients=False, release=2)
            yield case(
                "RaggedTensorToTensor",
                *given,
                Several([SPLITS]),
                row_partition_types=["ROW_SPLITS"],
                **options,
            )
        kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
        given = np.int64(-1), values, default
        yield case(
            "RaggedTensorToTensor",
            *given,
            Several([np.int64(5), ROWS]),
            row_partition_types=kinds,
            **options,
        )
        kinds = ["ROW_SPLITS"] * 2
        yield case(
            "RaggedTensorToTensor",
            *given,
            Several([OUTER, SPLITS]),
            row_partition_types=kinds,
            **options,
        )
        yield case("RaggedTensorToSparse", Several([OUTER, SPLITS]), values, gradients=False)
        yield case(
            "RaggedGather",
            Several([SPLITS]),
            values,
            [2, 1, 0, 2],
            OUTPUT_RAGGED_RANK=1,
            gradients=False,
        )
    given = np.int64([-1, 2]), texts([]), texts(""), Several([NONE])
    yield case("RaggedTensorToTensor", *given, row_partition_types=["ROW_SPLITS"], release=2)
    yield case("RaggedTensorToSparse", Several([NONE]), texts([]))
    yield case("RaggedTensorToSparse", Several([SPLITS]), normal(4), fails=True)
    yield case("RaggedGather", Several([SPLITS]), TEXTS, [4], OUTPUT_RAGGED_RANK=1, fails=True)
    yield case("RaggedRange", [0, 5, 2], [3, 0, 2], [2, -2, 1])
    yield case("RaggedRange", 0.5, [2.0, 0.0], 0.5, gradients=False)
    yield case("RaggedRange", 0, 3, 0, fails=True)

    ids, indices = np.int32([1, 1, 0, 3, 9, 3]), np.stack([ROWS, np.int64([0, 1, 0, 1, 2, 0])], 1)
    for weights, binary in [(np.float32([]), False), (np.float32([]), True), (normal(6), False)]:
        options = dict(binary_output=binary, gradients=False, release=2)
        yield case("RaggedBincount", SPLITS, ids, 4, weights, **options)
        yield case("DenseBincount", ids, 4, weights, **options)
        yield case("DenseBincount", ids.reshape(2, 3), 4, weights.reshape(-1, 3), **options)
        yield case("SparseBincount", indices, ids, np.int64([5, 3]), 4, weights, **options)
    yield case("DenseBincount", [-1], 4, np.float32([]), release=2, fails=True)
