"""Warm starts from torchest checkpoints, safetensors files and TensorFlow checkpoints."""

import functools
import json
import shutil

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torchest as te
from tests.canned.test_reference import in_batches
from tests.feature_column import reference
from tests.support import toy
from tests.support.reference import FOLDER
from torchest.checkpoint.tensorflow import TensorFlowCheckpoint
from torchest.cli.job import Job
from torchest.core.logs import warn_once
from torchest.estimator.warm_start import copying
from torchest.estimator.warm_start.start import WarmStart
from torchest.nn.embedding import defer_table_allocation

fc = te.feature_column
RECORDS = FOLDER / "records"
(TENSORFLOW,) = json.loads((RECORDS / "checkpoint.json").read_text())["cases"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return toy.estimator(tmp_path_factory.mktemp("old"), random_seed=7).train(toy.batches)


@pytest.fixture
def saved(tmp_path):
    def save(**tensors):
        safetensors.torch.save_file(tensors, tmp_path / "old.safetensors")
        return tmp_path / "old.safetensors"

    return save


def warm(folder, *settings, model=toy.net, **named):
    source = te.WarmStartSettings(*settings, **named)
    return toy.estimator(folder / "new", model=model, warm_start_from=source)


def fresh(model=toy.net):
    torch.manual_seed(0)
    return model()


def by_hand(model, batches):
    optimizer = toy.sgd(model)
    for features, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("replicas", [None, pytest.param(2, marks=pytest.mark.processes)])
def test_training_starts_from_the_weights_with_a_new_optimizer_and_step(tmp_path, old, replicas):
    new = toy.estimator(tmp_path, replicas, warm_start_from=old.model_dir).train(toy.batches)
    assert toy.saved_steps(tmp_path) == [0, 5]
    toy.assert_close(toy.weights(new), by_hand(old.load_model(), toy.plain_batches()))


def test_a_resume_wins_over_the_warm_start_even_when_its_source_is_gone(tmp_path, old):
    class First(te.Hook):
        def begin(self, run):
            toy.assert_same_bits(run.model.state_dict(), fifth)

    source = shutil.copytree(old.latest_checkpoint(), tmp_path / "copy")
    fifth = toy.weights(warm(tmp_path, source).train(toy.endless, steps=5))
    toy.assert_same_bits(toy.weights(warm(tmp_path, source)), fifth)
    shutil.rmtree(source)
    warm(tmp_path, source).train(toy.endless, [First()], steps=1)
    assert toy.saved_steps(tmp_path / "new") == [0, 5, 6]


def test_evaluate_predict_and_load_model_need_no_training(tmp_path, old):
    new = te.Estimator(toy.model_fn, tmp_path, None, None, old.model_dir, model=toy.net)
    assert new.evaluate(toy.batches) == {**old.evaluate(toy.batches), "global_step": 0}
    np.testing.assert_equal(list(new.predict(toy.batches)), list(old.predict(toy.batches)))
    toy.assert_same_bits(toy.weights(new), toy.weights(old))
    assert new.latest_checkpoint() is None


def test_patterns_choose_what_is_loaded(tmp_path, old):
    expected = {**toy.weights(old), "3.weight": fresh()[3].weight}
    toy.assert_same_bits(toy.weights(warm(tmp_path, old.model_dir, [r"0\.", ".*bias"])), expected)


@pytest.mark.parametrize("remote", [False, True])
def test_renames_and_other_dtypes_come_from_a_safetensors_file(tmp_path, saved, remote):
    path = saved(head=torch.tensor([1, 2, 3], dtype=torch.bfloat16))
    if remote:
        fsspec.filesystem("memory").pipe(url := f"memory:/{path}", path.read_bytes())
    new = warm(tmp_path, url if remote else path, "3.bias", None, {"3.bias": "head"})
    toy.assert_same_bits(toy.weights(new), {**fresh().state_dict(), "3.bias": torch.arange(1.0, 4)})


def test_buffers_scalars_tied_and_lazy_weights_are_loaded(tmp_path):
    def model(first=lambda: nn.LazyLinear(2)):
        layers = nn.Sequential(first(), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
        layers[3].weight = layers[2].weight
        return layers

    trained = model(lambda: nn.Linear(4, 2))
    trained(toy.X)
    stored = {key: value for key, value in trained.state_dict().items() if key != "2.weight"}
    safetensors.torch.save_file(stored, tmp_path / "tied")
    new = warm(tmp_path, tmp_path / "tied", model=model)
    toy.assert_same_bits(toy.weights(new), trained.state_dict())


def test_a_changed_vocabulary_moves_rows_or_columns(tmp_path, saved, monkeypatch):
    def model():
        return nn.ModuleDict({"rows": nn.Embedding(4, 2), "columns": nn.Linear(4, 2, bias=False)})

    monkeypatch.setattr(copying, "_CHUNK_VALUES", 4)
    table = torch.tensor([[1.0, 2], [3, 4], [5, 6], [7, 8]])  # a, b, c, and a bucket
    (tmp_path / "old.txt").write_text("a\nb\nc\n")
    info = functools.partial(te.VocabInfo, ["c", "z", "a", "b"], 3, 1, tmp_path / "old.txt")
    infos = {"rows.weight": info(), "columns.weight": info(-1, nn.init.ones_, axis=1)}
    path = saved(**{"rows.weight": table, "columns.weight": table.t().contiguous()})
    new, own = warm(tmp_path, path, None, infos, model=model).load_model(), fresh(model).rows.weight
    assert new.rows.weight.tolist() == [[5, 6], own[1].tolist(), [1, 2], own[3].tolist()]
    assert new.columns.weight.tolist() == [[5, 1, 1, 1], [6, 1, 2, 1]]


def shop(folder, colors, *more, **options):
    color = fc.categorical_column_with_vocabulary_list("color", colors)
    size = fc.categorical_column_with_identity("size", 3)
    return te.DNNLinearCombinedRegressor(
        folder,
        linear_feature_columns=[color, size, *more],
        dnn_feature_columns=[fc.embedding_column(color, 2), fc.embedding_column(size, 2)],
        dnn_hidden_units=[3],
        **options,
    )


SALES = [({"color": ["red", "blue", "red"], "size": [0, 1, 2], "age": [0, 1, 1]}, [1.0, 5, 2])]


def forecast(estimator):
    return [row["predictions"].item() for row in estimator.predict(SALES)]


@pytest.mark.parametrize("servers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_columns_keep_their_weights_when_their_rows_in_a_shared_table_move(tmp_path, servers):
    before = shop(tmp_path / "old", ["red", "blue"]).train(SALES, epochs=20)
    colors = ["green", "blue", "pink", "red"]
    info = te.VocabInfo(colors, -1, 0, ["red", "blue"])
    infos = {"linear/color": info, "dnn.inputs/color_embedding": info}
    strategy = te.distribute.ParameterServerStrategy(num_ps=servers) if servers else None
    after = shop(
        tmp_path / "new",
        colors,
        fc.categorical_column_with_identity("age", 2),
        warm_start_from=te.WarmStartSettings(
            before.model_dir, ["dnn", "linear.(bias|size)"], infos
        ),
        config=te.RunConfig(train_distribute=strategy),
    )
    assert forecast(after) == pytest.approx(forecast(before))
    after.train(SALES)
    first = after.predict(SALES, checkpoint_path=tmp_path / "new/model.ckpt-0")
    assert [row["predictions"].item() for row in first] == pytest.approx(forecast(before))


def test_a_ready_made_model_starts_from_its_own_state_dict(tmp_path, saved):
    before = shop(tmp_path / "old", ["red", "blue"]).train(SALES, epochs=3)
    after = shop(tmp_path / "new", ["red", "blue"], warm_start_from=saved(**toy.weights(before)))
    assert forecast(after) == forecast(before)


def test_a_table_on_servers_is_read_only_by_range(tmp_path, saved, monkeypatch):
    rows = torch.randn(1000, 4)
    with defer_table_allocation():
        table = te.distribute.Embedding(1000, 4)
    WarmStart(saved(weight=rows), lambda name: (), 0).apply(table, 0)
    source, reads = table.initial_rows.copies[0].source, []
    monkeypatch.setattr(source, "read", lambda *a, read=source.read: reads.append(a) or read(*a))
    assert torch.equal(table.initial_rows.make(300, 450), rows[300:450])
    assert (len(table.weight), reads) == (0, [("weight", 300, 450)])


@pytest.mark.parametrize("servers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_training_state_goes_on_as_if_it_were_the_same_job(tmp_path, servers):
    def job(name, **settings):
        def decay(optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        return toy.estimator(tmp_path / name, lr_scheduler=decay, **settings)

    with pytest.raises(toy.Crash):
        job("monday", save_checkpoints_steps=3).train(toy.batches, [toy.At(4, toy.crash)])
    source = te.WarmStartSettings(tmp_path / "monday", training_state=True)
    strategy = te.distribute.ParameterServerStrategy(num_ps=servers) if servers else None
    tuesday = job("tuesday", warm_start_from=source, train_distribute=strategy)
    assert tuesday.evaluate(toy.batches)["global_step"] == 3
    with pytest.raises(te.ConfigError, match="max_steps is 3, but it counts the 3 steps"):
        job("tuesday", warm_start_from=source).train(toy.batches, max_steps=3)
    tuesday.train(toy.batches)
    assert toy.saved_steps(tmp_path / "tuesday") == [3, 8]
    same = job("monday").train(toy.batches, resume_input=False)
    toy.assert_close(toy.weights(tuesday), toy.weights(same))


def wide_and_deep(folder, source):
    columns = {
        role: [reference.column(column) for column in TENSORFLOW[role]]
        for role in ("linear_feature_columns", "dnn_feature_columns")
    }
    return te.DNNLinearCombinedClassifier(
        folder, **columns, dnn_hidden_units=[5, 3], warm_start_from=source
    )


def test_a_tensorflow_checkpoint_gives_tensorflows_answers(tmp_path):
    estimator, expect = wide_and_deep(tmp_path, RECORDS / "checkpoint"), TENSORFLOW["expect"]
    batches = in_batches(
        TENSORFLOW["features"], {"dtype": "int64", "dense": TENSORFLOW["labels"]}, 8
    )
    rows = list(estimator.predict(batches))
    for key, recorded in expect["predict"].items():
        np.testing.assert_allclose([row[key] for row in rows], recorded, atol=1e-5)
    expected = {**expect["evaluate"], "global_step": 0}
    assert estimator.evaluate(batches) == pytest.approx(expected, abs=1e-5)


def test_a_ready_made_model_takes_patterns_of_tensorflows_names(tmp_path):
    source = te.WarmStartSettings(RECORDS / TENSORFLOW["prefix"], ".*input_layer.*")
    model = wide_and_deep(tmp_path, source).load_model()
    name = "dnn/input_from_feature_columns/input_layer/tags_embedding/embedding_weights"
    recorded = torch.tensor(TENSORFLOW["expect"]["variables"][name]["value"])
    assert torch.equal(model.dnn.inputs.tables["tags_embedding"].weight[:-1], recorded)
    assert not model.linear.table.weight.any()


def test_a_tensorflow_kernel_is_transposed_into_a_layer_of_ones_own(tmp_path):
    names = {"weight": "dnn/hiddenlayer_1/kernel", "bias": "dnn/hiddenlayer_1/bias"}
    new = warm(tmp_path, RECORDS / "checkpoint", ".*", None, names, model=lambda: nn.Linear(5, 3))
    kernel, bias = (TENSORFLOW["expect"]["variables"][name]["value"] for name in names.values())
    x = torch.randn(2, 5)
    torch.testing.assert_close(new.load_model()(x), x @ torch.tensor(kernel) + torch.tensor(bias))


def test_a_tensorflow_convolution_is_put_into_torchs_order(tmp_path, monkeypatch):
    kernel = torch.randn(1, 2, 3, 4)  # height, width, inputs, outputs
    monkeypatch.setattr(TensorFlowCheckpoint, "shape", lambda self, name: tuple(kernel.shape))
    monkeypatch.setattr(TensorFlowCheckpoint, "read", lambda self, name: kernel)
    settings = RECORDS / "checkpoint", "weight", None, {"weight": "dnn/logits/kernel"}
    layer = warm(
        tmp_path, *settings, model=lambda: nn.Conv2d(3, 4, (1, 2), bias=False)
    ).load_model()
    image = torch.randn(3, 1, 2)
    torch.testing.assert_close(layer(image).flatten(), torch.einsum("ihw,hwio->o", image, kernel))


WORDS = te.VocabInfo(["a", "b"], -1, 0, ["a"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vars_to_warm_start": ["0", "bias"]}, "'bias', which matches the start of no.* 0.weight"),
        ({"vars_to_warm_start": "*"}, "must be regular expressions"),
        ({"partition_strategy": "modulo"}, "Did you mean 'mod'"),
        ({"vars_to_warm_start": []}, "nothing would be loaded"),
        ({"var_name_to_prev_var_name": {"0.bais": "x"}}, "model lacks. Did you mean '0.bias'"),
        ({"var_name_to_prev_var_name": {"0.bias": "3.bais"}}, "has no '3.bais'. Did you mean"),
        ({"var_name_to_prev_var_name": {"0.bias": "3.bias"}}, r"\[16\] in the model, but \[3\]"),
        ({"vars_to_warm_start": "3", "var_name_to_prev_var_name": {"0.bias": "x"}}, "not match"),
        ({"var_name_to_vocab_info": {"3.bias": WORDS}}, r"2 new words.* is \[3\] in the model"),
        ({"var_name_to_vocab_info": {"3.bias": "words.txt"}}, "must map names to a VocabInfo"),
        ({"vars_to_warm_start": "0", "training_state": True}, "no patterns"),
    ],
)
def test_mistakes_in_the_settings_are_named_before_anything_is_saved(
    tmp_path, old, settings, message
):
    with pytest.raises(te.TorchestError, match=message):
        warm(tmp_path, old.model_dir, **settings).train(toy.batches)
    assert toy.saved_steps(tmp_path / "new") == []


def test_files_that_will_not_do_are_named(tmp_path, old, saved):
    whole = saved(**toy.weights(old))
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-5])
    torch.save(toy.weights(old), tmp_path / "model.pt")
    flipped = shutil.copytree(old.latest_checkpoint(), tmp_path / "flipped")
    (weights,) = flipped.glob("model-*")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    for name, message in {
        "absent": "nothing to warm-start from at",
        "cut": "cut is damaged",
        "model.pt": "torch.save is never read",
        "flipped": "its checksum is wrong",
    }.items():
        with pytest.raises(te.CheckpointError, match=message):
            warm(tmp_path, tmp_path / name).train(toy.batches)
    with pytest.raises(te.ConfigError, match="needs a torchest checkpoint"):
        warm(tmp_path, whole, training_state=True).train(toy.batches)


CUSTOM = "{model_fn: tests.support.toy:model_fn, model: tests.support.toy:net}"
CANNED = """
  type: LinearRegressor
  feature_columns:
    - {type: categorical_column_with_vocabulary_list, key: c, vocabulary_list: [x, 07]}
"""


def from_job_file(folder, estimator, warm_start):
    (folder / "job.yaml").write_text(f"estimator: {estimator}\ntrain: {{input_fn: 'a:b'}}")
    overrides = f"run.model_dir={folder}/new", f"estimator.warm_start_from={warm_start}"
    return Job(str(folder / "job.yaml"), overrides).estimator


def test_a_job_file_gives_a_path_or_settings(tmp_path, old, saved):
    new = from_job_file(tmp_path, CUSTOM, old.model_dir)
    toy.assert_same_bits(toy.weights(new), toy.weights(old))
    settings = f"""{{
      ckpt_to_initialize_from: {saved(w=torch.tensor([[4.0], [5.0]]))},
      vars_to_warm_start: null,
      var_name_to_prev_var_name: {{linear/c: w}},
      var_name_to_vocab_info: {{linear/c: {{
        new_vocab: [x, 07], new_vocab_size: 2, num_oov_buckets: 0, old_vocab: [7, 07],
        backup_initializer: "torch.nn.init:ones_"}}}}}}"""
    table = from_job_file(tmp_path, CANNED, settings).load_model().linear.table
    assert table.weight.flatten().tolist() == [1, 5, 0]
    with pytest.raises(te.ConfigError, match="Did you mean 'training_state'"):
        from_job_file(tmp_path, CUSTOM, "{ckpt_to_initialize_from: a, trainig_state: true}")


SHARDED = RECORDS / "sharded"
LOOKUPS = json.loads((SHARDED / "lookups.json").read_text())


class Partitioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = te.distribute.Embedding(200, 2), nn.Linear(200, 2, bias=False)


def partitioned(folder, strategy):
    names = {"table.weight": "table", "dense.weight": "table"}
    return warm(folder, SHARDED, ".*", None, names, partition_strategy=strategy, model=Partitioned)


@pytest.mark.parametrize("strategy", ["mod", "div", {"table.weight": "mod"}, None], ids=str)
def test_a_partitioned_table_gives_each_id_the_row_that_tensorflow_gave(tmp_path, caplog, strategy):
    warn_once.cache_clear()
    model = partitioned(tmp_path, strategy).load_model()
    expected = LOOKUPS["div" if strategy in ("div", None) else "mod"]
    assert model.table.weight[LOOKUPS["ids"]].tolist() == expected
    assert model.dense.weight.T[LOOKUPS["ids"]].tolist() == LOOKUPS["div"]  # a kernel is no table
    assert ["partition_strategy" in text for text in caplog.messages] == [True] * (not strategy)


def test_a_server_makes_any_range_of_an_interleaved_tables_rows():
    with defer_table_allocation():
        model = te.distribute.Embedding(200, 2)
    settings = te.WarmStartSettings(
        SHARDED, var_name_to_prev_var_name={"weight": "table"}, partition_strategy="mod"
    )
    WarmStart(settings, lambda name: (), 0).apply(model, 0)
    assert model.initial_rows.make(197, 200).tolist() == LOOKUPS["mod"][-3:]


def test_weights_from_tensorflow_for_hashed_text_draw_a_warning_about_trimming(tmp_path, caplog):
    warn_once.cache_clear()
    for _ in range(2):
        wide_and_deep(tmp_path, RECORDS / "checkpoint").load_model()
    (message,) = caplog.messages
    assert "'tags'" in message
    assert "trim=False" in message


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype", "fits"),
    [
        (2**40 + 1, torch.int32, False),
        (123456781, torch.float32, False),
        (-1, torch.uint8, False),
        (1e6, torch.float16, False),
        (0.5, torch.int64, False),
        (123456781, torch.int32, True),
        (0.1, torch.float16, True),
        (-torch.inf, torch.float16, True),
    ],
)
def test_a_value_is_loaded_only_into_a_type_that_holds_it(tmp_path, resumed, value, dtype, fits):
    def holding(tensor):
        model = toy.net()
        model.register_buffer("held", tensor.clone())
        return model

    stored = functools.partial(holding, torch.tensor([0, value]))
    toy.estimator(tmp_path / "old", model=stored).train(toy.batches, steps=1)
    other = functools.partial(holding, torch.zeros(2, dtype=dtype))
    job = warm(tmp_path, tmp_path / "old", model=other)
    job = toy.estimator(tmp_path / "old", model=other) if resumed else job
    if fits:
        assert torch.equal(job.load_model().held, torch.tensor([0, value], dtype=dtype))
    else:
        with pytest.raises(te.CheckpointError, match=rf"'held' in .* holds {value}, .*{dtype}"):
            job.load_model()
