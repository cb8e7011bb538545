import numpy as np

from tests.oracle.op_cases import TEXTS, Several, case, texts

LENGTHS = texts(["é" * n + "x" for n in (3, 4, 8, 16, 33, 150)])
WORDS = np.int64([[0, 0], [0, 1], [2, 0], [3, 0]]), TEXTS[:4], np.int64([4, 2])
NUMBERS = np.int64([[0, 0], [1, 0], [2, 0], [2, 1]]), np.int64([7, -1, 2**40, 0]), np.int64([4, 2])
MISSING = np.zeros([0, 2], np.int64), texts([]), np.int64([4, 0])
DENSE = texts([["a", ""], ["é", "b"], ["", ""], ["c", "d"]])


def lists(sparse, dense):
    return (*(Several(each[part] for each in sparse) for part in range(3)), Several(dense))


def cases():
    for x in (TEXTS.reshape(3, 2), LENGTHS, texts([]), texts("")):
        for count in (7, 2**62):
            yield case("StringToHashBucketFast", x, num_buckets=count)
            yield case("StringToHashBucket", x, num_buckets=count)
            yield case("StringToHashBucketStrong", x, num_buckets=count, key=[3, -5])
    for sparse, dense in [
        ([WORDS, NUMBERS], []),
        ([NUMBERS], [DENSE, np.int64([[1], [2], [3], [-4]])]),
        ([WORDS, MISSING], [DENSE]),
        ([], [DENSE, DENSE]),
    ]:
        given = lists(sparse, dense)
        inner = "int64" if any(each is NUMBERS for each in sparse) else "string"
        for count, key in [(11, 956888297470), (0, -3)]:
            types = dict(out_type="int64", internal_type=inner)
            yield case(
                "SparseCross", *given, hashed_output=True, num_buckets=count, hash_key=key, **types
            )
            hashed = dict(types, hashed_output=True, num_buckets=count)
            yield case("SparseFeatureCross", *given, **hashed)
            yield case("SparseFeatureCrossV2", *given, hash_key=key, **hashed)
        types = dict(out_type="string", internal_type=inner)
        yield case("SparseCross", *given, hashed_output=False, num_buckets=0, hash_key=0, **types)
        yield case("SparseCrossV2", *given, texts("é"), release=2)
    yield case("SparseCrossV2", *lists([WORDS], [DENSE[:3]]), texts(""), release=2, fails=True)
