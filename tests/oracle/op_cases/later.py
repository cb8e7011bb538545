"""Ops of the other families that TensorFlow 2 added, and `Dequantize`."""

import numpy as np

from tests.oracle.op_cases import Quantized, case, normal, uniform


def cases():
    for name, plain in [("quint8", np.uint8), ("qint8", np.int8), ("quint16", np.uint16)]:
        limits = np.iinfo(plain)
        levels = Quantized(name, np.array([[limits.min, 1], [77, limits.max]], plain))
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
            for low, high in [(-1.3, 2.1), (0.5, 0.5), (-4.0, 1.0)]:
                yield case("Dequantize", levels, low, high, mode=mode, gradients=False)
        for mode in ("MIN_COMBINED", "SCALED"):
            options = dict(mode=mode, axis=0, narrow_range=True, gradients=False, release=2)
            yield case("Dequantize", levels, [-1.0, -3.0], [2.0, 1.0], **options)

    later = dict(release=2)
    seed, key, counter = np.int64([7, -2]), np.uint64([2**63 + 5]), np.uint64([2**64 - 1, 3])
    yield case("StatelessRandomGetKeyCounter", seed, **later)
    yield case("StatelessRandomGetKeyCounterAlg", seed.astype(np.int32), **later)
    yield case("StatelessRandomGetAlg", **later)
    for name in ("RandomUniform", "RandomNormal", "TruncatedNormal"):
        yield case(f"Stateless{name}V2", [3, 3], key, counter, 1, **later)
    yield case("StatelessRandomUniformIntV2", [9], key, counter, 1, -3, 8, **later)
    yield case("BatchMatMulV3", normal(2, 3, 4), normal(5, 4), Tout="float32", adj_y=True, **later)
    yield case("Xlog1py", [0.0, 2.0], [-1.0, 0.5], gradients=False, **later)
    yield case("Xlog1py", normal(3), uniform(0, 2, 3), **later)
    for op in ("Erfinv", "Ndtri"):
        yield case(op, uniform(0.1, 0.9, 4), **later)
    for k in (0, -1):
        yield case("MatrixDiagV3", normal(2, 3), k, -1, -1, 0.5, gradients=[0], **later)
        yield case("MatrixDiagPartV3", normal(3, 4), k, 0.0, gradients=[0], **later)
        yield case("MatrixSetDiagV3", normal(3, 3), normal(3 + k), k, **later)
