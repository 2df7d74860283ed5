"""A type checker finds the misspelt names in a user's script, and none in the manual."""

import inspect
import re
import subprocess
import sys

import pytest

import torchest as te
from tests.test_docs import PAGES, ROOT, samples
from torchest.canned.estimators import CannedOptions
from torchest.core import estimator_spec

START = """
import torchest as te
from torchest import feature_column as fc

config = te.RunConfig()
columns = [fc.numeric_column("x")]
estimator = te.LinearClassifier(columns)
rows = te.data.Dataset.range(3)
head = te.RegressionHead()
spec = {"x": te.data.FixedLenFeature([], "float32"), "tags": te.data.VarLenFeature("str")}
te.data.parse_example([], spec)
"""
# Each line is checked with the right spelling, and with the wrong one.
LINES = """
te.RunConfig({save_checkpoints_steps|save_checkpoint_steps}=1)
te.RunConfig({tf_random_seed|tf_seed}=1)
config.replace({random_seed|random_sed}=1)
config.replace(tf_random_seed=1).{model_dir|modeldir}
config.replace(keep_checkpoint_max={1|"1"})
te.{Estimator|Estimater}
te.metrics.{accuracy|acuracy}
te.metrics.accuracy([1], [1], {weights|weight}=[1])
te.EstimatorSpec("infer", {predictions|prediction}=[1])
te.EstimatorSpec("infer", [1], train_op={None|print})
te.TrainSpec(lambda: rows, {max_steps|max_step}=1)
te.EvalSpec(lambda: rows, {slice_by|sliced_by}=["x"])
te.LinearClassifier(columns, {warm_start_from|warmstart_from}="old")
te.LinearRegressor(columns, {params|param}=None)
te.LinearEstimator(head, columns, {encode_once|encode_one}=False)
te.DNNClassifier([8], columns, {dropout|drop_out}=0.1)
te.DNNRegressor([8], columns, {lr_scheduler|scheduler}=None)
te.DNNEstimator(head, [8], columns, {lr_scheduler_interval|interval}="step")
te.DNNLinearCombinedClassifier({dnn_hidden_units|hidden_units}=[8])
te.DNNLinearCombinedRegressor({dnn_dropout|dropout}=0.1)
te.DNNLinearCombinedEstimator(head, {batch_norm|batchnorm}=True)
estimator.train(lambda: rows, {span|spam}="monday")
estimator.train(lambda: rows).{evaluate|evalute}
rows.shuffle().batch(2, {drop_remainder|drop_last}=True)
fc.numeric_column("x", {default_value|default}=0)
te.distribute.MirroredStrategy({min_replicas|min_replica}=1)
te.distribute.DynamicEmbedding(8, {max_rows|max_row}=1)
te.LoggingTensorHook(["loss"], {every_n_iter|every_n_itr}=1)
""".strip()
NAMES = "attr-defined", "call-arg", "name-defined"


def script(spelling):
    return START + re.sub(r"\{(.+?)\|(.+?)\}", rf"\{spelling}", LINES)


@pytest.mark.processes
@pytest.mark.timeout(400)  # without its cache, mypy reads all of torch
def test_mypy_finds_each_wrong_line_and_no_other(tmp_path):
    scripts = {"right": script(1), "wrong": script(2)}
    for page in PAGES:
        scripts[f"page_{page.stem}"] = "\n".join(source.lstrip() for _, source in samples(page))
    for name, text in scripts.items():
        (tmp_path / f"{name}.py").write_text(text)
    as_a_user = "--allow-untyped-defs", "--allow-incomplete-defs", "--check-untyped-defs"
    command = sys.executable, "-m", "mypy", *as_a_user, tmp_path
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"(\w+)\.py:(\d+): error.*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    # The manual's samples are not written for a type checker, and do not rule out None, say.
    found = {(name, n) for name, n, code in errors if name in ("right", "wrong") or code in NAMES}
    numbers = range(START.count("\n") + 1, len(scripts["wrong"].splitlines()) + 1)
    assert found == {("wrong", str(number)) for number in numbers}, done.stdout + done.stderr


def test_the_options_of_ready_made_estimators_are_those_of_estimator():
    given = {"model_fn", "model_dir", "config", "model", "optimizer"}
    others = inspect.signature(te.Estimator).parameters.keys() - given
    assert CannedOptions.__annotations__.keys() == {*others, "encode_once"}


def test_a_spec_names_each_argument_that_it_accepts_as_none():
    named = estimator_spec._TensorFlowArguments.__annotations__
    assert named.keys() == estimator_spec._REPLACED.keys()
