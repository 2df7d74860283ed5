"""Reading a job file: its spellings, its limits, and the messages for its mistakes."""

import inspect
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import torchest as te
from tests.support import toy
from torchest.cli import schema
from torchest.cli.document import MAX_BYTES
from torchest.cli.job import Job
from torchest.cli.schema import Call
from torchest.estimator.estimator import context_of

JOB = """\
estimator:
  model_fn: tests.support.toy:model_fn
  model: tests.support.toy:net
  optimizer: {call: "torch.optim:SGD", lr: 1e-1, momentum: 0.9}
  params:
    name: café
run:
  model_dir: out
  random_seed: 0
train:
  input_fn: tests.support.toy:batches
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def load(*overrides, text=JOB):
    Path("job.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    job = Job("job.yaml", overrides)
    _ = job.estimator, job.train_spec, job.eval_spec
    return job


def with_params(lines):
    return JOB.replace("    name: café\n", textwrap.indent(lines, "    ") + "\n")


def params(lines, *overrides):
    return load(*overrides, text=with_params(lines)).estimator.params


def test_a_job_file_trains_what_a_script_trains():
    job = load()
    written = toy.estimator("script").train(toy.batches)
    toy.assert_same_bits(
        toy.weights(job.estimator.train(job.train_spec.input_fn)), toy.weights(written)
    )


@pytest.mark.parametrize(
    "data",
    [
        JOB.encode("utf-8-sig"),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.replace("\n", "\r").encode(),
        JOB.replace("\n", "\r\n").encode("utf-16"),
        JOB.encode("cp1252"),
        f'---\nversion: "1"\n{JOB}...'.encode(),
    ],
    ids=["BOM", "BOM and CRLF", "CR", "UTF-16", "Windows-1252", "markers"],
)
def test_it_reads_the_same_however_it_was_saved(data):
    assert load(text=data).resolved() == load().resolved()


def test_values_have_the_types_of_yaml_1_2():
    found = params(
        "a: 1e-3\nb: 10_000\nc: no\nd: 2024-01-02\ne: '1'\nf: ~\ng: 010\nh: 1:30\n7: true"
    )
    expected = {"a": 0.001, "b": 10000, "c": "no", "d": "2024-01-02", "e": "1", "f": None, "g": 10}
    assert repr(found) == repr({**expected, "h": "1:30", 7: True})


def test_a_name_that_looks_like_a_number_keeps_its_spelling():
    job = load("run.model_dir=1.10", "eval.name=007", "eval.input_fn=tests.support.toy:batches")
    assert (job.estimator.model_dir, job.eval_spec.name) == ("1.10", "007")


def test_an_explicit_string_stays_one():
    assert params("a: !!str 1\nb: '${UNSET_HERE:-2}'") == {"a": "1", "b": "2"}


def test_aliases_are_copies_and_merges_yield_to_own_keys():
    found = params("a: &a {x: 1, y: [2]}\nb: {x: 3, <<: *a}\nc: *a", "estimator.params.c.y.0=4")
    assert found == {"a": {"x": 1, "y": [2]}, "b": {"x": 3, "y": [2]}, "c": {"x": 1, "y": [4]}}


def test_overrides_set_add_and_clear_values_and_the_last_wins():
    overrides = "a=1", "a=2e-2", "new.deep=[1, x]", "b=a=b #c: d", "c=", "7=new"
    found = params("a: 0\nc: 5\n7: old", *(f"estimator.params.{one}" for one in overrides))
    assert found == {"a": 0.02, "c": None, 7: "new", "new": {"deep": [1, "x"]}, "b": "a=b #c: d"}


def test_a_new_param_that_is_nearly_an_old_one_gets_a_warning(caplog):
    params("hidden: 1", *(f"estimator.params.{key}=2" for key in ("hidden", "depth", "hiden")))
    assert caplog.messages == [
        "Override estimator.params.hiden=2 adds a new key. Did you mean 'hidden'?"
    ]


def test_an_override_reaches_into_a_short_form():
    job = load("strategy=mirrored", "strategy.num_replicas=3", "estimator.model.dropout=0.25")
    assert job.config.train_distribute.num_replicas_in_sync == 3
    assert context_of(job.estimator).factories.build_model(job.config, 0)[2].p == 0.25


def test_a_built_in_function_takes_arguments():
    job = load()
    clamp = job.import_ref(Call(call="torch:clamp", max=1), ("estimator", "model"))
    assert clamp(torch.tensor(3)) == 1


def test_variables_expand_and_cannot_change_the_structure(monkeypatch):
    monkeypatch.setenv("RATE", "1e-3")
    monkeypatch.setenv("ODD", "x\nb: ${RATE}")
    lines = "a: ${RATE}\nb: runs/${RATE}\nc: ${UNSET_HERE:-4}\nd: $${RATE}\ne: ${ODD}"
    expected = {"a": 0.001, "b": "runs/1e-3", "c": 4, "d": "${RATE}", "e": "x\nb: ${RATE}"}
    assert params(lines) == expected
    assert load(text=load(text=with_params(lines)).resolved()).estimator.params == expected


def test_code_is_found_beside_the_file(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/beside_the_job.py").write_text("from torch.nn import Tanh as net")
    (tmp_path / "jobs/a.yaml").write_text(
        JOB.replace("tests.support.toy:net", "beside_the_job.py:net")
    )
    job = Job("jobs/a.yaml")
    assert isinstance(context_of(job.estimator).factories.build_model(job.config, 0), torch.nn.Tanh)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("random_seed", "random_sed", r"^job.yaml:9: run.random_sed: unknown key.*'random_seed'"),
        ("train:", "trian:", r"^job.yaml:10: trian: unknown key. Did you mean 'train'"),
        ("random_seed", "max_steps", r"^job.yaml:9: .*belongs in the section 'train'"),
        ("seed: 0", "seed: zero", r"^job.yaml:9: run.random_seed: must be .*integer.*'zero'"),
        ("seed: 0", "seed: true", r"^job.yaml:9: .*must be a number"),
        ("random_seed: 0", "precision: bf61", r"^job.yaml:9: .*Did you mean 'bf16'"),
        ("random_seed: 0", "micro_batch_size: 0", r"^job.yaml:9: run: micro_batch_size must be"),
        ("random_seed: 0", "model_dir: b", r"^job.yaml:9: run.model_dir is also set at job.yaml:8"),
        ("  random", "\trandom", r"^job.yaml:9: this is not valid YAML"),
        ("  model: tests.support.toy:net\n", "", r"^job.yaml:1: estimator.model: .* required"),
        ("toy:net", "toy:nett", r"^job.yaml:3: estimator.model: .*toy.py has no 'nett'.*'net'"),
        ("toy:net", "toys:net", r"^job.yaml:3: .*no module 'tests.support.toys'"),
        ("toy:net", "toy.net", r"^job.yaml:3: .*must be module:name"),
        ("toy:net", "toy:ROWS", r"^job.yaml:3: .*model must be a function"),
        ("momentum", "momentun", r"^job.yaml:4: .*unknown argument. Did you mean 'momentum'"),
        ("café", "${UNSET_HERE}", r"^job.yaml:6: .*\$\{UNSET_HERE\} is not set"),
        ("run:", "version: 2\nrun:", r"^job.yaml:7: version: .*Upgrade"),
        ("run:", "strategy: {num_ps: 2}\nrun:", r"^job.yaml:7: .*`type: parameter_server`"),
        ("run:", "strategy: MIRRORED\nrun:", r"^job.yaml:7: .*Did you mean 'mirrored'"),
        ("name: café", "name:\xa0café", r"^job.yaml:6: .*no-break"),
        ("    name", "    \xa0name", r"^job.yaml:6: .*no-break"),
        (JOB, "", r"^job.yaml must hold sections"),
        ("run:", "---\nrun:", r"^job.yaml:7: .*single document"),
    ],
    ids=range(23),
)
def test_a_mistake_is_named_with_its_file_and_line(old, new, message):
    with pytest.raises(te.ConfigError, match=message):
        load(text=JOB.replace(old, new))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=5", "^Override train.max_step=5: .*Did you mean 'max_steps'"),
        ("train.max_steps=-1", "^Override train.max_steps=-1: train: max_steps must be"),
        ("train.max_steps", "An override is dotted.key=value"),
        ("run.random_seed.x=1", "run.random_seed has no part 'x'"),
        ("train.hooks=[a", r"^Override train.hooks=\[a: this is not valid YAML"),
        ("train.hooks=[torch.nn:Linear]", "torch.nn:Linear is missing .*'in_features'"),
        ("train.hooks=[builtins:dict]", "hooks must hold instances of te.Hook"),
    ],
)
def test_a_mistake_in_an_override_is_blamed_on_it(override, message):
    with pytest.raises(te.ConfigError, match=message):
        load(override)


@pytest.mark.parametrize(
    "value", ["!!python/object/apply:os.mkdir [made]", "!!python/name:os.mkdir", "!own {a: 1}"]
)
def test_a_tag_builds_nothing(value):
    with pytest.raises(te.ConfigError, match=r"^job.yaml:6: tags such as"):
        params(f"a: {value}")
    assert not Path("made").exists()


LAUGHS = "\n".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("#" * MAX_BYTES, "larger than 1 MiB"),
        (f"k0: &k0 x\n{LAUGHS}", "100,000 values, counting each alias"),
        ("a: &a [*a]", "32 levels deep"),
        ("a: &a {<<: *a}", "32 levels deep"),
        ("a: " + "[" * 600 + "]" * 600, "32 levels deep"),
    ],
    ids=["size", "aliases", "cycle", "merged cycle", "depth"],
)
def test_limits_are_stated(lines, message):
    with pytest.raises(te.ConfigError, match=message):
        params(lines)


def test_a_file_that_is_missing_or_is_not_text_is_named():
    with pytest.raises(te.ConfigError, match=r"Cannot read the job file absent\.yaml"):
        Job("absent.yaml")
    with pytest.raises(te.ConfigError, match=r"job\.yaml:1: this is not YAML text"):
        load(text=b"PK\x03\x04\0")


def test_a_stray_byte_does_not_garble_the_rest_of_the_file():
    with pytest.raises(te.ConfigError, match=r"^job.yaml:12: this line is not UTF-8"):
        load(text=JOB.encode() + b"# \xfc\n")


def test_windows_1252_is_a_guess_and_says_so(caplog):
    assert load(text=JOB.encode("cp1252")).estimator.params == {"name": "café"}
    assert "job.yaml:6: this line is not UTF-8 text. It is read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        "a: [" + "1," * 500_000 + "]",
        f"k0: &k0 x\n{LAUGHS}",
        "k0: &k0 {a: 1}\n" + LAUGHS.replace("[", "{<<: [").replace("]", "]}"),
    ],
    ids=["values", "aliases", "merges"],
)
def test_a_file_over_the_limit_is_refused_before_the_slow_parser_sees_it(monkeypatch, lines):
    monkeypatch.setattr("torchest.cli.document.YAML", None)
    with pytest.raises(te.ConfigError, match=r"^job.yaml:\d+: a job may hold 100,000 values"):
        params(lines)


def test_the_limit_holds_for_what_only_yaml_1_2_allows():
    assert params("a: &a.b 1\nb: *a.b") == {"a": 1, "b": 1}
    merges = "k0: &k0 {a: 1}\n" + LAUGHS.replace("[", "{<<: [").replace("]", "]}")
    for lines in ("b: [" + "1," * 500_000 + "]", merges):
        with pytest.raises(te.ConfigError, match="a job may hold 100,000 values"):
            params(f"a: &a.b 1\n{lines}")


_NOT_IN_RUN = {"train_distribute", "experimental_distribute", "master", "others"}


@pytest.mark.parametrize(
    ("section", "classes", "elsewhere"),
    [
        (schema.EstimatorSection, [te.Estimator], {"model_dir", "config"}),
        (schema.RunSection, [te.RunConfig], _NOT_IN_RUN),
        (schema.TrainSection, [te.TrainSpec], set()),
        (schema.EvalSection, [te.EvalSpec], set()),
        (schema.ExporterSection, [te.LatestExporter, te.FinalExporter, te.BestExporter], set()),
        (
            schema.StrategySection,
            [
                te.distribute.OneDeviceStrategy,
                te.distribute.MirroredStrategy,
                te.distribute.FullyShardedStrategy,
                te.distribute.ParameterServerStrategy,
            ],
            set(),
        ),
    ],
)
def test_a_section_has_a_key_for_each_argument(section, classes, elsewhere):
    arguments = {name for own in classes for name in inspect.signature(own).parameters}
    own = {"type", "tf_random_seed", "input"}
    assert section.model_fields.keys() - own == arguments - elsewhere


def test_eval_distribute_is_a_strategy():
    config = load("run.eval_distribute={type: mirrored, num_replicas: 2}").estimator.config
    assert isinstance(config.eval_distribute, te.distribute.MirroredStrategy)
