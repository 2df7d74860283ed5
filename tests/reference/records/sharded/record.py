"""Records the checkpoints in this folder, and what TensorFlow reads from them.

Run it from here with tensorflow-cpu==2.15.1, in an environment of its own.
"""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
rng = np.random.RandomState(0)


def partitioned(name, shape, parts):
    values = rng.randint(-999, 999, shape).astype(np.float32) / 8
    return v1.get_variable(name, shape, initializer=values, partitioner=lambda shape, dtype: parts)


def record_sharded():
    """An Estimator's kind: partitioned variables on two devices, and one file for each device."""
    with tf.Graph().as_default():
        with tf.device("/cpu:0"):
            partitioned("table", (200, 2), [3, 1])  # starts above 63 take two bytes in a key
            partitioned("columns", (2, 5), [1, 2])
            v1.train.create_global_step()
        with tf.device("/cpu:1"):
            partitioned("deep/cube", (3, 2, 2), [2, 1, 1])
            for dtype in ("float16", "bfloat16", "float64", "int8", "int32", "uint8", "bool"):
                values = tf.cast(rng.randint(0, 100, (2, 3)) % 7, dtype)
                v1.get_variable(f"typed/{dtype}", initializer=values)
            v1.get_variable("empty", (0, 3))
            v1.get_variable("note", initializer="text")
        saver = v1.train.Saver(sharded=True, save_relative_paths=True)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            return saver.save(session, "./model.ckpt", 7, write_meta_graph=False)


def record_objects():
    """TensorFlow 2's kind, which names a variable by the path to it."""
    return tf.train.Checkpoint(kernel=tf.Variable([[1.5, -2.0]])).write("objects")


def numbers_in(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {
        name: {
            "dtype": dtype.name,
            "shape": reader.get_variable_to_shape_map()[name],
            "value": np.asarray(reader.get_tensor(name)).astype(float).tolist(),
        }
        for name, dtype in sorted(reader.get_variable_to_dtype_map().items())
        if dtype != tf.string
    }


found = {Path(prefix).name: numbers_in(prefix) for prefix in (record_sharded(), record_objects())}
Path("variables.json").write_text(json.dumps({"source": tf.__version__, "checkpoints": found}))
