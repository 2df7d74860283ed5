"""Records what TensorFlow looks up in the partitioned `table` by each partition strategy.

Run it from here with tensorflow-cpu==2.15.1, in an environment of its own.
"""

import json
from pathlib import Path

import tensorflow as tf

v1 = tf.compat.v1
IDS = [0, 1, 2, 3, 66, 67, 134, 197, 198, 199]

with tf.Graph().as_default(), v1.Session() as session:
    table = v1.get_variable("table", (200, 2), partitioner=v1.fixed_size_partitioner(3))
    v1.train.Saver().restore(session, "./model.ckpt-7")
    rows = {s: session.run(v1.nn.embedding_lookup(table, IDS, s)).tolist() for s in ("mod", "div")}
Path("lookups.json").write_text(json.dumps({"source": tf.__version__, "ids": IDS, **rows}))
