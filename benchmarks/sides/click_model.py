"""The ranking model that both sides train on parameter servers, and its made-up rows."""

import numpy as np

from benchmarks.sides.click_log import BUCKETS, IDS, NUMBERS

BATCH, STEPS, TEST_ROWS = 512, 600, 20_480
WIDTH, HIDDEN_UNITS, RATE = 8, [256, 128], 0.05


def rows(count, seed):
    """Features and labels. A few ids are frequent and most are rare, as in a real log."""
    chance = np.random.default_rng(seed)
    features = {name: chance.standard_normal(count, np.float32) for name in NUMBERS}
    ranks = {name: (BUCKETS ** chance.random(count)).astype(np.int64) for name in IDS}
    features |= {name: own * 7919 % BUCKETS for name, own in ranks.items()}
    score = features["I1"] - features["I2"] + 2 * (ranks["C1"] < 10) - 2 * (ranks["C2"] < 10)
    return features, (score + chance.standard_normal(count) > 0).astype(np.int64)


def columns_of(feature_column):
    """13 numbers, and 26 tables of a million rows, made with either side's module."""
    ids = [feature_column.categorical_column_with_identity(name, BUCKETS) for name in IDS]
    numbers = [feature_column.numeric_column(name) for name in NUMBERS]
    return [*numbers, *(feature_column.embedding_column(column, WIDTH) for column in ids)]
