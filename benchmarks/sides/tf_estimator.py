"""tf.estimator 2.15 on the census job, with its input parsed once and cached, and on clicks."""

import os
import time

import tensorflow as tf

from benchmarks.sides import click_model

tf1 = tf.compat.v1
columns = tf.feature_column
_servers = []  # they must outlive the function that starts them

NAMES = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education_num",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital_gain",
    "capital_loss",
    "hours_per_week",
    "native_country",
    "income",
]
NUMBERS = {
    "age": (38.58, 13.64),
    "education_num": (10.08, 2.573),
    "capital_gain": (1078, 7385),
    "capital_loss": (87.3, 403),
    "hours_per_week": (40.44, 12.35),
}
WORDS = ["education", "marital_status", "relationship", "workclass"]


def _path(name):
    return os.path.join(os.environ["TORCHEST_CENSUS_DIR"], name)


def _input(name, batch_size, epochs=None):
    def parse(lines):
        defaults = [0.0 if column in NUMBERS else "" for column in NAMES]
        values = tf.io.decode_csv(tf.strings.regex_replace(lines, ", ", ","), defaults)
        row = dict(zip(NAMES, values, strict=True))
        label = tf.cast(tf.strings.regex_full_match(row["income"], ">50K.?"), tf.int32)
        return {key: row[key] for key in (*NUMBERS, *WORDS, "occupation")}, label

    def input_fn():
        lines = tf.data.TextLineDataset(_path(name))
        lines = lines.filter(lambda line: tf.strings.regex_full_match(line, r"\d.*"))
        if epochs is None:
            return lines.batch(batch_size).map(parse)
        rows = lines.batch(4096).map(parse).unbatch().cache().shuffle(32561)
        return rows.batch(batch_size).repeat(epochs).prefetch(4)

    return input_fn


def _config():
    filters = [
        "/job:ps",
        "/job:{}/task:0".format(
            "worker" if '"type": "worker"' in os.environ.get("TF_CONFIG", "") else "chief"
        ),
    ]
    threads = int(os.environ["OMP_NUM_THREADS"])
    session = tf1.ConfigProto(
        intra_op_parallelism_threads=threads,
        device_filters=filters if "TF_CONFIG" in os.environ else [],
    )
    return tf.estimator.RunConfig(session_config=session, experimental_max_worker_delay_secs=0)


def _estimator(folder):
    with open(_path("adult.data")) as file:
        rows = [line.strip().split(", ") for line in file if line.strip()]
    words = [
        columns.categorical_column_with_vocabulary_list(
            key, sorted({r[NAMES.index(key)] for r in rows})
        )
        for key in WORDS
    ]
    occupation = columns.categorical_column_with_hash_bucket("occupation", 1000)
    ages = columns.bucketized_column(columns.numeric_column("age"), [18, *range(25, 70, 5)])
    crosses = [[words[0], "occupation"], [ages, words[0], "occupation"]]
    numbers = [
        columns.numeric_column(key, normalizer_fn=lambda x, m=mean, s=deviation: (x - m) / s)
        for key, (mean, deviation) in NUMBERS.items()
    ]
    return tf1.estimator.DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=[
            *words,
            occupation,
            ages,
            *(columns.crossed_column(c, 1000) for c in crosses),
        ],
        linear_optimizer=tf1.train.FtrlOptimizer(0.005),
        dnn_feature_columns=[
            *numbers,
            *map(columns.indicator_column, words),
            columns.embedding_column(occupation, 8),
        ],
        dnn_optimizer=tf1.train.AdagradOptimizer(0.001),
        dnn_hidden_units=[100, 75, 50, 25],
        config=_config(),
    )


class Clock(tf.estimator.SessionRunHook):
    """Times the steps, from the end of the first, which warms the graph up."""

    began = None

    def begin(self):
        self.step = tf1.train.get_global_step()

    def after_run(self, context, values):
        if self.began is None:
            self.began, self.first = time.perf_counter(), context.session.run(self.step)
        self.ended = time.perf_counter()

    def end(self, session):
        self.rate = float(session.run(self.step) - self.first) / (self.ended - self.began)


def _join_cluster(config):
    if config.cluster_spec:
        tf1.disable_control_flow_v2()  # or the model's own summaries cannot be placed on a server
        server = tf.distribute.Server(
            config.cluster_spec, config.task_type, config.task_id, config=config.session_config
        )
        _servers.append(server)
        if config.task_type == "ps":
            server.join()


def census(folder, batch_size, epochs):
    """Under a TF_CONFIG too, where each trainer takes its share of the epochs."""
    estimator = _estimator(folder)
    config = estimator.config
    _join_cluster(config)
    began = time.perf_counter()
    estimator.train(
        _input("adult.data", batch_size, epochs // config.num_worker_replicas), [clock := Clock()]
    )
    seconds = time.perf_counter() - began
    if not config.is_chief:
        return {}
    accuracy = float(estimator.evaluate(_input("adult.test", 4096))["accuracy"])
    return {"examples/s": 32561 * epochs / seconds, "steps/s": clock.rate, "learned": accuracy}


def clicks(folder):
    """Each trainer takes its share of the batches, which are cut beforehand."""

    def batches(count, seed, shards=1, shard=0):
        size, rows = click_model.BATCH, click_model.rows(count, seed)
        cut = tf.nest.map_structure(lambda own: own.reshape(-1, size)[shard::shards], rows)
        return tf.data.Dataset.from_tensor_slices(cut).prefetch(4)

    estimator = tf1.estimator.DNNClassifier(
        click_model.HIDDEN_UNITS,
        click_model.columns_of(columns),
        folder,
        optimizer=tf1.train.AdagradOptimizer(click_model.RATE),
        config=_config(),
        loss_reduction=tf1.losses.Reduction.SUM_OVER_BATCH_SIZE,
    )
    config, count = estimator.config, click_model.STEPS * click_model.BATCH
    _join_cluster(config)
    share = config.num_worker_replicas, config.global_id_in_cluster
    estimator.train(lambda: batches(count, 0, *share), [clock := Clock()])
    if not config.is_chief:
        return {}
    accuracy = float(estimator.evaluate(lambda: batches(click_model.TEST_ROWS, 1))["accuracy"])
    return {"steps/s": clock.rate, "learned": accuracy}
