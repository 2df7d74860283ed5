"""`torchest init`, `check` and `schema`."""

import json
import os
import sys
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from torchest.cli.main import main

CONFIGS = Path(__file__).parents[2] / "configs"
DIGITS = CONFIGS / "digits.yaml"
CLUSTER = {"chief": ["a:1"], "worker": ["b:2", "c:3"]}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def torchest(*arguments, code=0, **environ):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=environ)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def tf_config(type, index, cluster=CLUSTER):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": type, "index": index}})}


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_help_with_an_example(name):
    assert f"torchest {name}" in torchest(name, "--help").partition("Example")[2]


@pytest.mark.parametrize("name", ["agent", "server"])
def test_the_agent_has_two_names(name):
    result = CliRunner().invoke(main, [name], env={"TF_CONFIG": None})
    assert "Say where to listen" in result.stderr


@pytest.mark.processes
def test_the_job_that_init_writes_learns(cluster, tmp_path):
    assert "torchest run 'my job/job.yaml'" in torchest("init", "my job")
    running = cluster().spawn("run", lambda: os.chdir(tmp_path) or main(["run", "my job/job.yaml"]))
    assert running.wait() == 0, running.stderr
    assert json.loads(running.stdout)["accuracy"] >= 0.95


@pytest.mark.parametrize("name", ["job.yaml", "model.py"])
def test_init_writes_nothing_if_either_file_is_there(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"would overwrite {name}" in torchest("init", ".", code=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_init_names_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write file/a/job.yaml: Not a directory" in torchest("init", "file/a", code=1)


@pytest.mark.parametrize(
    ("strategy", "environ", "role", "rank", "peers"),
    [
        ("auto", {}, "worker:0 (the chief)", "0 of 1", "none"),
        ("{type: mirrored, num_replicas: 2}", {}, "worker:0 (the chief)", "0 of 2", "worker:1"),
        ("auto", TORCHRUN, "worker:2", "2 of 3", "worker:0, worker:1"),
        ("parameter_server", TORCHRUN, "ps:0", "none", "worker:0, worker:1"),
        ("auto", tf_config("worker", 1), "worker:1", "2 of 3", "chief:0 at a:1, worker:0 at b:2"),
        (
            "auto",
            tf_config("evaluator", 0),
            "evaluator:0",
            "none",
            "chief:0 at a:1, worker:0 at b:2, worker:1 at c:3",
        ),
    ],
)
def test_check_prints_the_tasks_place_and_writes_nothing(
    tmp_path, strategy, environ, role, rank, peers
):
    lines = torchest("check", DIGITS, f"strategy={strategy}", **environ).splitlines()[1:]
    facts = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
    assert (facts["role"], facts["rank"]) == (role, rank)
    assert facts["peers"] == peers
    assert facts["devices"].startswith(("cpu", "cuda"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("override", "environ", "message"),
    [
        ("run.random_sed=1", {}, "Did you mean 'random_seed'"),
        ("eval.input_fn=torchest.examples.digits:input", {}, "Did you mean 'input_fn'"),
        ("strategy={type: mirrored, num_gpus: 99}", {}, "needs GPU"),
        ("strategy=one_device", TORCHRUN, "3 trainers"),
        ("strategy=auto", {"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        ("strategy=auto", tf_config("worker", 0, {"worker": ["a:1", "b"]}), "host:port"),
        ("eval=", tf_config("evaluator", 0), "no `eval` section"),
    ],
)
def test_check_finds_mistakes_in_the_file_and_in_the_environment(override, environ, message):
    assert message in torchest("check", DIGITS, override, code=1, **environ)


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(torchest("schema"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_passes_check_and_the_schema(editor, path, monkeypatch):
    for name in ("DAY", "CLICKS"):  # a default would hide that a scheduler has left one out
        monkeypatch.setenv(name, "given")
    assert "is valid" in torchest("check", path)
    editor.validate(YAML(typ="safe").load(path))


@pytest.mark.parametrize(
    ("section", "valid"),
    [
        ("strategy: mirrored", True),
        ("run:", True),
        ("run:\n  random_seed: ${SEED:-1}\n  precision: ${PRECISION:-bf16}", True),
        ("eval: {input_fn: 'torchest.examples.digits:input_fn', exporters: [BestExporter]}", True),
        ("strategy: mirored", False),
        ("run: {random_sed: 1}", False),
        ("run: {random_seed: many}", False),
        ("train: {max_steps: 1}", False),
        ("train: {input_fn: input_fn}", False),
        ("estimator: {model: 'torchest.examples.digits:model'}", False),
    ],
)
def test_the_schema_and_check_agree(tmp_path, editor, section, valid):
    yaml = YAML()
    job = {**yaml.load(DIGITS), **yaml.load(section)}
    yaml.dump(job, tmp_path / "job.yaml")
    assert editor.is_valid(job) == valid
    torchest("check", "job.yaml", code=0 if valid else 1)
