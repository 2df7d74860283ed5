"""What both sides of the click-log benchmark read, and the columns that they make of it."""

NUMBERS = [f"I{n}" for n in range(1, 14)]
IDS = [f"C{n}" for n in range(1, 27)]
NAMES = ["clicked", *NUMBERS, *IDS]
CROSSES = [("C1", "C2"), ("C3", "C4"), ("C5", "C6"), ("C7", "C8", "C9")]
BUCKETS, SHUFFLE_BUFFER = 1_000_000, 10_000


def columns_of(feature_column):
    """The numeric and the categorical columns, made with either side's module."""
    numeric = [feature_column.numeric_column(name, default_value=0.0) for name in NUMBERS]
    hashed = [feature_column.categorical_column_with_hash_bucket(name, BUCKETS) for name in IDS]
    crossed = [feature_column.crossed_column(keys, BUCKETS) for keys in CROSSES]
    return numeric, hashed + crossed
