"""Saves small TensorFlow 2 models, with what each computes.

Run it with TensorFlow 2.0, 2.15 (the last with Keras 2) and the current release: each writes its
own answers. The keys of a case's `answer.npz` start with "input:", "output:", "gradient:" (of the
sum of the outputs' squares), and where it has a training function "training:" and "after:".
"""

import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.oracle import ANSWERS

keras, layers = tf.keras, tf.keras.layers
RELEASE = ".".join(tf.__version__.split(".")[:2])
random = np.random.RandomState(0)
TEXTS = ["The cat, the HAT!", "", "Grüße  aus\tKöln", "東京 cat", "unseen words"]


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def save(model):
    (model.save if RELEASE in ("2.0", "2.15") else model.export)("model")


def tuned():
    """A CNN with a frozen layer, batch norm, slots and metrics."""
    model = keras.Sequential(
        [
            keras.Input((6, 6, 2), name="x"),
            layers.Conv2D(3, 3, padding="same"),
            layers.BatchNormalization(momentum=0.5),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(2, name="y"),
        ]
    )
    # Under Keras 2, this layer's variables still call themselves trainable.
    model.layers[0].trainable = False
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(normal(4, 6, 6, 2), normal(4, 2))
    save(model)
    return model, dict(x=normal(3, 6, 6, 2)), lambda x: dict(y=model(x, training=True))


def two_heads():
    """The inputs and outputs are lists, in another order than their names'."""
    q, p = keras.Input((3,), name="q"), keras.Input((3,), name="p")
    hidden = layers.BatchNormalization()(layers.Dense(4)(q - 2 * p))
    model = keras.Model([q, p], [layers.Dense(2, name=name)(hidden) for name in "ba"])
    save(model)

    def training(p, q):
        return dict(zip("ba", model([q, p], training=True)))

    return model, dict(p=normal(4, 3), q=normal(4, 3)), training


def dropout():
    model = keras.Sequential([keras.Input((50,), name="x"), layers.Dropout(0.5), layers.Dense(2)])
    save(model)
    return model, dict(x=normal(3, 50)), None


def recurrent():
    x = keras.Input((4,), name="x", dtype="int32")
    y = layers.LSTM(2)(layers.Embedding(5, 3, mask_zero=True)(x))
    model = keras.Model(x, y)
    save(model)
    return model, dict(x=np.array([[1, 2, 3, 4], [4, 1, 0, 0]], np.int32)), None


class Centring(tf.Module):
    def __init__(self):
        self.w, self.mean = (
            tf.Variable(normal(3), name="w"),
            tf.Variable(normal(3), False, name="m"),
        )

    @tf.function
    def apply(self, x, training):
        if training:
            self.mean.assign(tf.reduce_mean(x, 0))
        return (x - self.mean) * self.w

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def serve(self, x):
        return dict(y=self.apply(2 * x, training=False))


def own_flag():
    """A plain module, whose function was traced for training too."""
    model = Centring()
    model.apply.get_concrete_function(tf.TensorSpec([None, 3]), training=True)
    tf.saved_model.save(model, "model", model.serve)
    return model, dict(x=normal(4, 3)), lambda x: dict(y=model.apply(2 * x, training=True))


class Reversing(tf.Module):
    def __init__(self):
        self.w, self.v = tf.Variable(normal(3, 2), name="w"), tf.Variable(normal(2), name="v")
        self.strength = tf.Variable(0.5, trainable=False, name="strength")

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def serve(self, x):
        @tf.custom_gradient
        def reverse(h):
            return tf.identity(h), lambda g: -self.strength * g

        @tf.custom_gradient
        def softplus(h):  # its ordinary gradient overflows
            e = tf.exp(h)
            return tf.minimum(tf.math.log1p(e), 5.0), lambda g: g * (1 - 1 / (1 + e)) + 0.1 * h

        h = reverse(tf.nn.swish(x @ self.w))
        return dict(y=softplus(tf.add(h, [0.0, 100.0])) * self.v)


def gradients():
    """Gradients that read a variable, and tensors of the forward pass."""
    model = Reversing()
    tf.saved_model.save(model, "model", model.serve)
    return model, dict(x=normal(4, 3)), None


def gradients_left_out():
    model, options = Reversing(), tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(model, "model", model.serve, options)
    return model, dict(x=normal(4, 3)), None


def text():
    """Keras's text, lookup and hashing layers, each with an output."""
    Path("words.txt").write_text("cat\n東京\nhat\n", "utf-8")
    line, word = (keras.Input((1,), name=name, dtype="string") for name in ("line", "word"))
    number = keras.Input((2,), name="number", dtype="int64")

    def vectors(**options):
        layer = layers.TextVectorization(**options)
        layer.adapt(TEXTS[:4])
        return layer(line)

    def lookup(**options):
        return layers.StringLookup(**{"vocabulary": ["cat", "東京"], **options})(word)

    outputs = dict(
        ids=vectors(),
        padded=vectors(output_sequence_length=3),
        characters=vectors(split="character", standardize="lower"),
        tf_idf=vectors(output_mode="tf_idf", ngrams=2),
        multi_hot=vectors(output_mode="multi_hot", ngrams=(1, 3)),
        count=vectors(output_mode="count", standardize=None),
        from_file=lookup(vocabulary="words.txt", num_oov_indices=3, mask_token=""),
        one_hot=lookup(output_mode="one_hot"),
        numbers=layers.IntegerLookup(vocabulary=[7, -3], num_oov_indices=2)(number),
        hashed=layers.Hashing(11, mask_value="")(word),
        salted=layers.Hashing(11, salt=[3, 5])(number),
        crossed=layers.HashedCrossing(13)((line, word)),
        encoded=layers.CategoryEncoding(4, output_mode="count")(layers.Hashing(4)(number)),
    )
    outputs["embedded"] = layers.Embedding(9, 2)(outputs["from_file"])
    model = keras.Model(dict(line=line, word=word, number=number), outputs)
    save(model)
    words = ["cat", "", "東京", "dog", "é"]
    line, word = (np.array([[each.encode()] for each in given]) for given in (TEXTS, words))
    return model, dict(line=line, word=word, number=random.randint(-3, 8, (5, 2))), None


class Tables(tf.Module):
    def __init__(self):
        Path("prices.tsv").write_text("cat\t1.5\n東京\t-2\n", "utf-8")
        from_file = tf.lookup.TextFileInitializer("prices.tsv", tf.string, 0, tf.float32, 1)
        by_line = tf.lookup.TextFileInitializer("prices.tsv", tf.int64, -1, tf.string, -2, 1)
        self.prices = tf.lookup.StaticHashTable(from_file, 0.25)
        self.lines = tf.lookup.StaticHashTable(by_line, "?")
        self.saved = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        self.saved.insert(["cat", ""], [0, 1])
        self.dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [0.0] * 2, -8, -9)
        self.dense.insert(tf.constant([0, 1], tf.int64), normal(2, 2))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(self, word):
        ids = self.saved.lookup(word)
        found = dict(price=self.prices.lookup(word), line=self.lines.lookup(ids), ids=ids)
        return dict(found, rows=self.dense.lookup(ids), size=self.saved.size())


def tables():
    """Tables from the columns of an asset, and from the checkpoint."""
    model = Tables()
    tf.saved_model.save(model, "model", model.serve)
    return model, dict(word=np.array([b"cat", b"", "東京".encode(), b"dog"])), None


class Lists(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(self, word):
        ops, lengths = tf.raw_ops, tf.strings.length(word)
        grown = ops.EmptyTensorList(element_shape=[-1], max_num_elements=-1, element_dtype=tf.int32)
        for length in lengths:
            grown = ops.TensorListPushBack(input_handle=grown, tensor=tf.range(length))
        joined, _ = ops.TensorListConcatV2(
            input_handle=grown, element_shape=[-1], leading_dims=[], element_dtype=tf.int32
        )
        return dict(joined=joined, doubled=tf.map_fn(lambda each: each + each, word))


def lists():
    """Loops that collect strings, and rows of several lengths."""
    model = Lists()
    tf.saved_model.save(model, "model", model.serve)
    return model, dict(word=np.array([b"cat", b"", "é".encode()])), None


def augmented():
    """Its training function needs ops that its signature does not."""
    model = keras.Sequential([keras.Input((4, 4, 1), name="x"), layers.RandomRotation(0.1)])
    save(model)
    return model, dict(x=normal(2, 4, 4, 1)), None


def record(case, archive):
    model, inputs, training = case()
    loaded, given = tf.saved_model.load("model"), {k: tf.constant(v) for k, v in inputs.items()}
    answer = {f"input:{key}": value for key, value in inputs.items()}
    signature = loaded.signatures["serving_default"]
    with tf.GradientTape() as tape:
        outputs = signature(**given) if case not in OWN_GRADIENTS else model.serve(**given)
        total = sum(tf.reduce_sum(y * y) for y in outputs.values() if y.dtype.is_floating)
    weights = model.trainable_variables if case in OWN_GRADIENTS else tape.watched_variables()
    weights = [w for w in weights if not (case is tuned and "conv" in w.name)]
    for weight, gradient in zip(weights, tape.gradient(total, weights) if weights else ()):
        answer[f"gradient:{weight.name[:-2]}"] = tf.convert_to_tensor(gradient).numpy()
    for key, value in outputs.items():
        answer[f"output:{key}"] = np.asarray(value, "S" if value.dtype == tf.string else None)
    if training and (RELEASE in ("2.0", "2.15") or case is own_flag):
        answer.update({f"training:{k}": v.numpy() for k, v in training(**given).items()})
        answer.update({f"after:{v.name[:-2]}": v.numpy() for v in model.variables})
    np.savez("model/answer.npz", **answer)
    for path in sorted(filter(Path.is_file, Path("model").rglob("*"))):
        if path.name not in ("keras_metadata.pb", "fingerprint.pb"):
            entry = tarfile.TarInfo(f"{case.__name__}/{path.relative_to('model')}")
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


OWN_GRADIENTS = gradients, gradients_left_out
CASES = {
    "2.0": [tuned, two_heads, dropout, recurrent, own_flag],
    "2.15": [tuned, two_heads, dropout, recurrent, text, augmented],
    "current": [tuned, own_flag, gradients, gradients_left_out, text, tables, lists],
}

if __name__ == "__main__":
    release = RELEASE if RELEASE in CASES else "current"
    with tarfile.open(ANSWERS.resolve() / f"saved_models_{release}.tar.xz", "w:xz") as archive:
        for case in CASES[release]:
            os.chdir(tempfile.mkdtemp())
            keras.backend.clear_session()
            record(case, archive)
            shutil.rmtree(os.getcwd())
