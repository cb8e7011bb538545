"""Trains a combined Estimator from records, in a Python with TensorFlow 1.15.

It writes the records and the checkpoint of step 0 to a folder. Each line of input is a number of
steps for `Estimator.train` to make, and the answer is the last loss.
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

columns = tf.feature_column
# The columns and layers of TensorFlow's wide-and-deep example for the census data.
NUMBERS = ("age", "education_num", "capital_gain", "capital_loss", "hours_per_week")
WORDS = dict(education=16, marital_status=7, relationship=6, workclass=9, occupation=15)
EXAMPLES = 16384


def write_records(path):
    random = np.random.RandomState(0)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(EXAMPLES):
            example = tf.train.Example()
            features = example.features.feature
            for name in NUMBERS:
                features[name].float_list.value.append(random.uniform())
            for name, count in WORDS.items():
                features[name].bytes_list.value.append(f"{name} {random.randint(count)}".encode())
            features["label"].int64_list.value.append(random.randint(2))
            writer.write(example.SerializeToString())


def wide_and_deep():
    numbers = [columns.numeric_column(name) for name in NUMBERS]
    listed = [
        columns.categorical_column_with_vocabulary_list(name, [f"{name} {i}" for i in range(count)])
        for name, count in list(WORDS.items())[:-1]
    ]
    occupation = columns.categorical_column_with_hash_bucket("occupation", 1000)
    ages = columns.bucketized_column(numbers[0], [i / 11 for i in range(1, 11)])
    crosses = [
        columns.crossed_column([*more, "education", "occupation"], 1000) for more in ([], [ages])
    ]
    deep = [*map(columns.indicator_column, listed), columns.embedding_column(occupation, 8)]
    return [*listed, occupation, ages, *crosses], [*numbers, *deep]


class Turns(tf.train.SessionRunHook):
    """Waits between turns, so that they can be interleaved with another process's."""

    left = 0

    def before_run(self, context):
        self.left = self.left or int(sys.stdin.readline() or sys.exit())
        return tf.train.SessionRunArgs(tf.get_collection("losses")[-1])

    def after_run(self, context, values):
        self.left -= 1
        if not self.left:
            print(values.results, flush=True)


def serve(folder, batch_size, threads):
    write_records(f"{folder}/records")
    wide, deep = wide_and_deep()
    spec = columns.make_parse_example_spec([*wide, *deep])
    spec["label"] = tf.io.FixedLenFeature([1], tf.int64)

    def data():
        return tf.data.experimental.make_batched_features_dataset(
            f"{folder}/records", batch_size, spec, label_key="label", shuffle=False
        )

    config = tf.estimator.RunConfig(
        save_summary_steps=0,
        log_step_count_steps=None,
        session_config=tf.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
        ),
    )
    model = tf.estimator.DNNLinearCombinedClassifier(
        folder, wide, dnn_feature_columns=deep, dnn_hidden_units=[100, 75, 50, 25], config=config
    )
    model.train(data, hooks=[Turns()])


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
