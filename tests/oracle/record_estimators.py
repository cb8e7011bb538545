"""Trains canned Estimators, and records each folder with the 30 steps that follow it.

Run it with TensorFlow 1.15.5 and again with 2.15, the last to have Estimators: each writes its
own answers. A case has the folder, `records`, and in `answer.npz` the losses and the last values.
"""

import io
import os
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.oracle import ANSWERS

v1, columns = tf.compat.v1, tf.feature_column
BATCH, BEFORE, AFTER = 8, 10, 30
CITIES = ["Zürich", "Lagos", "東京", "Lima", "Oslo"]
TAGS = ["a", "b", "é", "", "long tag", "z"]
GRADES = ["low", "mid", "high"]


def write_records(path, count, seed):
    """Some features are missing, some are empty, and some strings are in no vocabulary."""
    random = np.random.RandomState(seed)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(count):
            tags = random.choice(TAGS, random.randint(4))
            strings = dict(
                city=random.choice([*CITIES, "Nowhere"], random.randint(2)),
                user=[f"user {random.randint(30)}"],
                seen=[f"item {each}" for each in random.randint(20, size=random.randint(4))],
                item=[f"item {random.randint(20)}"],
                tags=tags,
                grade=[random.choice(GRADES)],
                plan=random.choice(["free", "paid", ""], random.randint(2)),
            )
            floats = dict(
                age=[random.uniform(0, 1)][: random.randint(5)],
                place=random.normal(size=2),
                tag_weights=random.uniform(-0.2, 2, len(tags)),
                price=[random.normal()],
                weight=[random.uniform(0.5, 2)],
            )
            integers = dict(
                count=random.randint(6, size=random.randint(3)), clicked=[random.randint(2)]
            )
            example = tf.train.Example()
            features = example.features.feature
            for kind, given in [("bytes", strings), ("float", floats), ("int64", integers)]:
                for name, values in given.items():
                    if len(values):
                        values = [v.encode() if kind == "bytes" else v for v in values]
                        getattr(features[name], f"{kind}_list").value.extend(values)
            writer.write(example.SerializeToString(deterministic=True))


def some_columns(city):
    age = columns.numeric_column("age", default_value=0.5)
    buckets = columns.bucketized_column(age, [0.2, 0.5, 0.8])
    user, seen, item = (
        columns.categorical_column_with_hash_bucket(name, 17) for name in ("user", "seen", "item")
    )
    tags = columns.categorical_column_with_vocabulary_list("tags", TAGS[:3], num_oov_buckets=2)
    weighted = columns.weighted_categorical_column(tags, "tag_weights")
    count = columns.categorical_column_with_identity("count", 5, default_value=0)
    crossed = columns.crossed_column([buckets, city, "seen"], 23)
    share = getattr(columns, "shared_embedding_columns", None) or columns.shared_embeddings
    place = columns.numeric_column("place", [2], normalizer_fn=lambda x: x / 2)
    wide = [city, user, buckets, weighted, crossed, count, place]
    deep = [
        age,
        columns.indicator_column(city),
        columns.indicator_column(weighted),
        columns.embedding_column(user, 3, combiner="sqrtn", max_norm=1.0),
        columns.embedding_column(weighted, 2),
        *share([seen, item], 3),
    ]
    return wide, deep


def listed_city():
    return columns.categorical_column_with_vocabulary_list("city", CITIES)


def spec_of(every, **more):
    return {**columns.make_parse_example_spec(every), **more}


def fixed(dtype, shape=(1,)):
    return tf.io.FixedLenFeature(shape, dtype)


def labelled(features, label):
    features = dict(features)
    return features, features.pop(label)


def partitioned():
    return v1.fixed_size_partitioner(2)


def linear():
    """Batches are parsed in a map. One vocabulary is a file."""
    Path("cities.txt").write_text("\n".join(CITIES) + "\n", "utf-8")
    city = columns.categorical_column_with_vocabulary_file("city", "cities.txt", num_oov_buckets=1)
    wide, _ = some_columns(city)
    spec = spec_of(wide, clicked=fixed(tf.int64))

    def data(path):
        batches = tf.data.TFRecordDataset(path).repeat().batch(BATCH)
        return batches.map(lambda x: labelled(tf.io.parse_example(x, spec), "clicked")).prefetch(1)

    optimizer = v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.2)
    kind = v1.estimator.LinearClassifier
    return kind(wide, "model", optimizer=optimizer, partitioner=partitioned()), data


def dnn():
    """Each example is parsed before batching. Its label is a string, and it has a weight."""
    _, deep = some_columns(listed_city())
    spec = spec_of(deep, grade=fixed(tf.string), weight=fixed(tf.float32))

    def data(path):
        examples = tf.data.TFRecordDataset([path]).map(
            lambda x: labelled(tf.io.parse_single_example(x, spec), "grade"), num_parallel_calls=2
        )
        return examples.batch(BATCH, drop_remainder=True)

    options = dict(weight_column="weight", label_vocabulary=GRADES, batch_norm=True)
    kind = v1.estimator.DNNClassifier
    return kind([6, 4], deep, "model", 3, input_layer_partitioner=partitioned(), **options), data


def combined_model(kind, **options):
    wide, deep = some_columns(listed_city())
    plan = columns.categorical_column_with_vocabulary_list("plan", ["free", "paid"])
    model = kind("model", [*wide, plan], dnn_feature_columns=deep, dnn_hidden_units=[5], **options)
    return model, [*wide, *deep, plan]


def combined():
    """TensorFlow's own helper reads the records."""
    kind = v1.estimator.DNNLinearCombinedClassifier
    if tf.__version__.startswith("2"):
        model, every = combined_model(tf.estimator.DNNLinearCombinedClassifier)
    else:
        model, every = combined_model(kind, input_layer_partitioner=partitioned())
    spec = spec_of(every, clicked=fixed(tf.int64))
    make = tf.data.experimental.make_batched_features_dataset
    return model, lambda path: make(path, BATCH, spec, label_key="clicked", shuffle=False)


def one_shot():
    """The input function has its own iterator, and computes with each example."""
    model, every = combined_model(v1.estimator.DNNLinearCombinedRegressor)
    plan = tf.io.FixedLenFeature([], tf.string, "")
    spec = spec_of(every, price=fixed(tf.float32, ()), plan=plan)

    def parse(record):
        features, price = labelled(tf.io.parse_single_example(record, spec), "price")
        features["user"] = tf.sparse.reorder(features["user"])
        features["place"] -= tf.reduce_mean(features["place"])
        return features, tf.reshape(price, [1])

    def data(path):
        files = tf.data.Dataset.from_tensor_slices([path])
        examples = files.flat_map(lambda name: tf.data.TFRecordDataset(name).map(parse))
        return v1.data.make_one_shot_iterator(examples.batch(BATCH)).get_next()

    return model, data


def parsed_late():
    """The iterator gives records, which the model's own graph parses."""
    wide, _ = some_columns(listed_city())
    spec = spec_of(wide, price=fixed(tf.float32))

    def data(path):
        records = v1.data.make_one_shot_iterator(tf.data.TFRecordDataset(path).batch(BATCH))
        return labelled(tf.io.parse_example(records.get_next(), spec), "price")

    return v1.estimator.LinearRegressor(wide, "model", sparse_combiner="mean"), data


def by_the_first_table_ops(count):
    table = tf.raw_ops.HashTable(key_dtype=tf.int64, value_dtype=tf.float32)
    keys, values = np.int64([0, 2]), np.float32([0.5, -1])
    start = tf.raw_ops.InitializeTable(table_handle=table, keys=keys, values=values)
    v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, start)
    found = tf.raw_ops.LookupTableFind(table_handle=table, keys=count, default_value=0.25)
    found.set_shape(count.shape)
    return found / tf.cast(tf.raw_ops.LookupTableSize(table_handle=table), tf.float32)


def padded():
    """Examples are padded to one length, and the pipeline looks their words up."""
    spec = dict(seen=tf.io.VarLenFeature(tf.string), price=fixed(tf.float32))
    spec.update(tags=tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True))
    spec.update(clicked=fixed(tf.int64))
    clicked = columns.numeric_column("clicked", 1, None, tf.int64, by_the_first_table_ops)
    seen = columns.categorical_column_with_identity("seen", 4)
    tags = columns.categorical_column_with_hash_bucket("tags", 7)

    def data(path):
        words = tf.lookup.KeyValueTensorInitializer(["item 1", "item 2"], [1, 2])
        table = tf.lookup.StaticHashTable(words, 3)

        def parse(record):
            features, price = labelled(tf.io.parse_single_example(record, spec), "price")
            return dict(features, seen=table.lookup(features["seen"].values)), price

        examples = tf.data.TFRecordDataset(path).map(parse)
        shapes = dict(seen=[5], tags=[None], clicked=[1]), [1]
        values = dict(seen=-1, tags="z", clicked=np.int64(0)), 0.0
        return examples.padded_batch(BATCH, shapes, values)

    return v1.estimator.LinearRegressor([seen, tags, clicked], "model", optimizer="Adam"), data


def linear_v2():
    wide, _ = some_columns(listed_city())
    spec = spec_of(wide, clicked=fixed(tf.int64))

    def data(path):
        examples = tf.data.TFRecordDataset(path).map(lambda x: tf.io.parse_single_example(x, spec))
        return examples.batch(BATCH).map(lambda features: labelled(features, "clicked"))

    return tf.estimator.LinearClassifier(wide, "model"), data


class Losses(tf.estimator.SessionRunHook):
    def __init__(self):
        self.values = []

    def before_run(self, context):
        return tf.estimator.SessionRunArgs(v1.get_collection("losses")[-1])

    def after_run(self, context, values):
        self.values.append(values.results)


def record(case, archive):
    write_records("first", BATCH * BEFORE, 0)
    write_records("records", BATCH * AFTER, 1)
    model, data = case()
    model.train(lambda: data("first"), steps=BEFORE)
    files = {path.name: path.read_bytes() for path in Path("model").glob(f"model.ckpt-{BEFORE}.*")}
    files.update({f"assets/{path.name}": path.read_bytes() for path in Path().glob("*.txt")})
    files["records"] = Path("records").read_bytes()
    losses, answer = Losses(), io.BytesIO()
    model.train(lambda: data("records"), steps=AFTER, hooks=[losses])
    # The slots of a partitioned variable are saved as parts of wholes that do not exist.
    names = (
        name for name in model.get_variable_names() if not re.search("Ftrl|Adagrad|Adam", name)
    )
    last = {name: model.get_variable_value(name) for name in names}
    np.savez(answer, losses=losses.values, **last)
    for name, content in sorted({**files, "answer.npz": answer.getvalue()}.items()):
        entry = tarfile.TarInfo(f"{case.__name__}/{name}")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    v1.disable_eager_execution()
    version = tf.__version__[0]
    cases = {
        "1": [linear, dnn, combined, one_shot, parsed_late, padded],
        "2": [combined, linear_v2, one_shot],
    }[version]
    with tarfile.open(ANSWERS.resolve() / f"estimators_{version}.tar.xz", "w:xz") as archive:
        for case in cases:
            os.chdir(tempfile.mkdtemp())
            record(case, archive)
            shutil.rmtree(os.getcwd())
