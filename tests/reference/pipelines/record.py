"""Records tf.data's batches for random programs. Run it from the root, with TensorFlow 2.15.1.

PYTHONPATH=tests/data python tests/reference/pipelines/record.py
"""

import json
import random
from pathlib import Path

import programs
import tensorflow as tf


class Builder(programs.Builder):
    int64, arange, total, length = tf.int64, *map(staticmethod, (tf.range, tf.reduce_sum, tf.size))

    def scalar(self, value):
        return tf.constant(value, tf.int64)


drawn = [programs.draw(random.Random(seed)) for seed in range(400)]
cases = [[program, Builder(tf.data.Dataset).answer(program)] for program in drawn]
lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
Path(__file__).with_name("answers.json").write_text(f"[\n{lines}\n]\n")
