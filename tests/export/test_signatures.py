"""Several entry points over one copy of the weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import torchest as te
from tests.export import towers
from tests.export.towers import FEATURES, HISTORY, SIGNATURES
from tests.support.serving import respond_to
from torchest.cli.main import main
from torchest.export.model import load_signatures

USERS = 250_000
JOB = """\
estimator:
  model_fn: tests.export.towers:model_fn
  model: tests.export.towers:Towers
  optimizer: tests.export.towers:optimizer
  params: {users: 10}
train: {input_fn: "tests.export.towers:batches", max_steps: 2}
eval:
  input_fn: tests.export.towers:batches
  exporters:
    - type: FinalExporter
      signatures:
        serving_default: {}
        item: {predict_fn: "tests.export.towers:item_vector"}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return towers.estimator(tmp_path_factory.mktemp("towers"), USERS).train(towers.batches)


@pytest.fixture(scope="module")
def path(trained):
    return Path(trained.export_saved_model(f"{trained.model_dir}/e", signatures=SIGNATURES))


def check(path, answers):
    for name, expected in answers.items():
        model = te.export.load(path, signature=name)
        found = model({key: (FEATURES | HISTORY)[key] for key in model.input_names})
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value, atol=1e-6)


def test_each_signature_answers_as_the_model_does(trained, path):
    check(path, towers.answers(trained.load_model()))


def test_a_stored_export_with_signatures_loads():
    stored = Path(__file__).parent / "formats/version_3_signatures"
    check(stored, json.loads((stored / "assets.extra/answers.json").read_text()))


def test_a_signature_takes_only_what_it_reads(path):
    found = {name: model.input_names for name, model in load_signatures(path).items()}
    assert found == {
        "serving_default": ["user"],
        "item": ["item"],
        "score": ["user", "item"],
        "history": ["steps"],
    }
    body = json.dumps({"instances": [{"user": "a", "item": 7}]}).encode()
    assert list(json.loads(respond_to(te.export.load(path), "predict", body))) == ["predictions"]


def test_a_receiver_may_lack_the_features_of_a_tower_that_is_not_used(trained, tmp_path):
    receiver = te.export.build_raw_serving_input_receiver_fn({"user": ["a"]})
    found = te.export.load(trained.export_saved_model(tmp_path, receiver))(FEATURES)["user"]
    np.testing.assert_allclose(found, [row["user"] for row in trained.predict([FEATURES])])
    signatures = {"score": te.export.EntryPoint(towers.score, receiver)}
    with pytest.raises(te.ExportError, match=r"signature 'score'.* item, which the receiver lacks"):
        trained.export_saved_model(tmp_path, signatures=signatures)


def test_the_weights_are_stored_once_and_held_once(path):
    assert sum(file.stat().st_size for file in path.rglob("*.*")) < 1.5 * USERS * 2 * 4
    assert len(list(path.rglob("*.safetensors"))) == 1
    places = set()
    for model in load_signatures(path).values():
        held = [cell.cell_contents for cell in model._program.__closure__]
        (module,) = (own for own in held if hasattr(own, "parameters"))
        places |= {own.data_ptr() for own in module.parameters() if len(own) >= USERS}
    assert len(places) == 1


def test_the_commands_show_and_call_each_signature(trained, path, tmp_path):
    def torchest(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    inputs = json.loads(torchest("inspect", path, "--json").stdout)["inputs"]
    assert [row["name"] for row in inputs if row["signature"] == "score"] == ["user", "item"]
    (rows := tmp_path / "items.csv").write_text("\n".join(map(str, ["item", *FEATURES["item"]])))
    lines = torchest("predict", path, rows, "--signature", "item").stdout.splitlines()
    expected = towers.answers(trained.load_model())["item"]["item"]
    np.testing.assert_allclose([json.loads(line)["item"] for line in lines], expected, atol=1e-6)
    assert "It has: serving_default" in torchest("predict", path, rows, "--signature", "x").stderr


def test_an_unknown_signature_lists_those_there_are(path):
    with pytest.raises(te.ExportError, match="It has: serving_default, item, score, history"):
        te.export.load(path, signature="items")


@pytest.mark.parametrize(
    ("signatures", "message"),
    [
        (["item"], "a dict by name"),
        ({"": towers.history_receiver}, "letters, digits"),
        ({"item": "item"}, "must be a te.export.EntryPoint"),
        ({"serving_default": towers.history_receiver}, "Give only one"),
    ],
)
def test_an_exporter_refuses_bad_signatures_at_once(signatures, message):
    with pytest.raises(te.TorchestError, match=message):
        te.BestExporter("best", towers.history_receiver, signatures=signatures)


def test_a_job_file_exports_signatures(tmp_path):
    (job := tmp_path / "job.yaml").write_text(f"{JOB}run: {{model_dir: {tmp_path}/run}}\n")
    for command in "run", "export":
        result = CliRunner().invoke(main, [command, str(job)])
        assert result.exit_code == 0, result.output
    expected = towers.answers(towers.estimator(tmp_path / "run").load_model())
    for name in "final", "manual":
        check(tmp_path / "run/export" / name, {k: expected[k] for k in ("serving_default", "item")})


def test_a_saved_model_of_tensorflow_is_called_that(tmp_path):
    (tmp_path / "17").mkdir()
    (tmp_path / "17/saved_model.pb").touch()
    for folder in tmp_path, tmp_path / "17":
        with pytest.raises(te.ExportError, match="SavedModel"):
            te.export.load(folder)
