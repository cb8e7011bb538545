import numpy as np
import tensorflow as tf

from tests.oracle.op_cases import Several, case, texts


def example(**features):
    made = tf.train.Example()
    for key, values in features.items():
        feature = made.features.feature[key.replace("city", "城市")]
        kind = dict(city="bytes", count="int64", place="float")[key]
        getattr(feature, f"{kind}_list").value.extend(values)
    return made.SerializeToString(deterministic=True)


FULL = example(city=["Zürich".encode(), b""], count=[3, -1, 2**40], place=[0.5, -2])
RECORDS = texts([FULL, b"", example(city=[b"\xff"], place=[1, 2]), example(count=[4])])
NONE, CITY = texts([]), "城市"
NO_FLOATS = np.float32([])
# The sparse keys and types, and then each dense feature's key, default and shape.
WANTED = [
    ([CITY, "count", "absent"], ["string", "int64", "float32"], []),
    ([], [], [("place", np.float32([9, 8]), [2]), ("absent", texts("é"), [])]),
    (["place"], ["float32"], [(CITY, texts("pad"), [-1]), ("count", np.int64(0), [-1, 1])]),
]


def calls(records, sparse, types, dense, **options):
    keys, defaults, shapes = zip(*dense) if dense else ((), (), ())
    options.update(
        sparse_types=types, dense_shapes=[[None if n < 0 else n for n in s] for s in shapes]
    )
    names = [Several(map(texts, each)) for each in (sparse, keys)]
    if records.ndim:
        yield case("ParseExample", records, NONE, *names, Several(defaults), **options)
    options.update(num_sparse=len(sparse))
    if not records.ndim:
        named = dict(sparse_keys=sparse, dense_keys=keys)
        yield case("ParseSingleExample", records, Several(defaults), **named, **options)
    options.update(ragged_value_types=[], ragged_split_types=[], release=2)
    names = texts(sparse), texts(keys), NONE
    yield case("ParseExampleV2", records, NONE, *names, Several(defaults), **options)


def cases():
    for records in (RECORDS, NONE, texts(FULL), texts(b"")):
        for wanted in WANTED:
            yield from calls(records, *wanted)
    for records in (RECORDS[:2], texts(b"")):  # a required feature is missing
        yield from calls(records, [], [], [("place", NO_FLOATS, [2])], fails=True)
    for records in (RECORDS[:1], texts(FULL)):
        yield from calls(records, [], [], [("place", NO_FLOATS, [3])], fails=True)
        yield from calls(records, ["place"], ["int64"], [], fails=True)
    yield from calls(texts([b"\x0a\x7f no Example"]), ["count"], ["int64"], [], fails=True)
    options = dict(num_sparse=0, sparse_types=[], dense_shapes=[], release=2)
    options.update(ragged_value_types=["string", "int64"], ragged_split_types=["int64", "int32"])
    yield case(
        "ParseExampleV2", RECORDS, NONE, NONE, NONE, texts([CITY, "count"]), Several(), **options
    )
