import json
import shutil
import struct
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
import torch

import torchest as te
from torchest.checkpoint.tensorflow import TensorFlowCheckpoint, is_tensorflow_checkpoint
from torchest.core import protobuf
from torchest.core.crc import masked_crc32c
from torchest.core.errors import CheckpointError, CorruptCheckpointError, NotFoundError

RECORDS = Path(__file__).parents[1] / "reference" / "records"
(WIDE_AND_DEEP,) = json.loads((RECORDS / "checkpoint.json").read_text())["cases"]
SHARDED = json.loads((RECORDS / "sharded" / "variables.json").read_text())["checkpoints"]
RECORDED = {
    WIDE_AND_DEEP["prefix"]: WIDE_AND_DEEP["expect"]["variables"],
    **{f"sharded/{prefix}": variables for prefix, variables in SHARDED.items()},
}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(RECORDS / "sharded", tmp_path / "model"))


def read_all(path):
    checkpoint = TensorFlowCheckpoint(path)
    return {name: checkpoint.read(name).tolist() for name in checkpoint.names}


@pytest.mark.parametrize("prefix", RECORDED)
def test_reads_what_tensorflow_reads(prefix):
    checkpoint = TensorFlowCheckpoint(RECORDS / prefix)
    assert checkpoint.names == sorted(RECORDED[prefix])
    for name, recorded in RECORDED[prefix].items():
        expected = torch.tensor(recorded["value"], dtype=torch.float64).reshape(recorded["shape"])
        expected = expected.to(getattr(torch, recorded["dtype"]))
        assert checkpoint.shape(name) == expected.shape
        torch.testing.assert_close(checkpoint.read(name), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["", "model.ckpt-7", "model.ckpt-7.index", "model.ckpt-7.data-00001-of-00002"]
)
def test_is_found_by_its_folder_its_prefix_or_one_of_its_files(folder, name):
    assert is_tensorflow_checkpoint(folder / name)
    assert TensorFlowCheckpoint(folder / name).prefix == str(folder / "model.ckpt-7")


@pytest.mark.parametrize("gone", ["/gone/", "C:\\\\Users\\\\me\\\\", "runs\\", "D:/runs\\\\"])
def test_is_found_in_a_folder_that_was_moved(folder, gone):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{gone}model.ckpt-7"\r\n')
    assert TensorFlowCheckpoint(folder).prefix == str(folder / "model.ckpt-7")


@pytest.mark.parametrize("name", ["", "model.ckpt-7"])
def test_its_variables_are_listed_and_loaded_like_torchests_own(folder, name):
    recorded = SHARDED["model.ckpt-7"]
    assert te.list_variables(folder / name) == [(k, v["shape"]) for k, v in recorded.items()]
    for key in "table", "global_step", "typed/bfloat16":
        assert te.load_variable(folder / name, key).tolist() == recorded[key]["value"]


def test_is_found_in_a_saved_model(folder):
    (folder / "variables").mkdir()
    for file in folder.glob("objects.*"):
        file.rename(folder / "variables" / f"variables{file.suffix}")
    assert read_all(folder) == {"kernel/.ATTRIBUTES/VARIABLE_VALUE": [[1.5, -2.0]]}


def test_is_read_from_a_url(folder):
    fsspec.filesystem("memory").put(str(folder), "/tensorflow", recursive=True)
    assert read_all("memory://tensorflow") == read_all(folder)


def test_other_paths_are_not_checkpoints(tmp_path):
    (tmp_path / "model.ckpt-3").mkdir()
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-3"\n')
    (tmp_path / "weights.safetensors").touch()
    for name in ("", "model.ckpt-3", "weights.safetensors", "absent"):
        assert not is_tensorflow_checkpoint(tmp_path / name)
    with pytest.raises(CheckpointError, match="no TensorFlow checkpoint"):
        TensorFlowCheckpoint(tmp_path)


def test_a_name_that_is_mistyped_or_holds_strings_is_explained(folder):
    with pytest.raises(NotFoundError, match="Did you mean 'table'"):
        TensorFlowCheckpoint(folder).read("tabel")
    with pytest.raises(CheckpointError, match="holds strings"):
        TensorFlowCheckpoint(folder).read("note")


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00002", "data-00001-of-00002"])
def test_damage_is_reported_or_harmless(folder, suffix):
    file = folder / f"model.ckpt-7.{suffix}"
    good, expected = file.read_bytes(), read_all(folder)
    places = range(0, len(good), max(1, len(good) // 100))
    flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in places]
    messages = []
    for damaged in (*flipped, b"", good[: len(good) // 2]):
        file.write_bytes(damaged)
        try:
            assert read_all(folder) == expected  # padding and strings are never read
        except CorruptCheckpointError as error:
            messages.append(str(error))
    assert len(messages) > 0.8 * len(flipped)
    assert all(message.startswith(str(file)) for message in messages)


def test_a_missing_shard_is_named(folder):
    (folder / "model.ckpt-7.data-00001-of-00002").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"data-00001-of-00002.* missing"):
        read_all(folder)


def recompress(index: Path, compression: int) -> None:
    """Rewrites an index of one block of entries, with that block in Snappy."""

    def block(content, kind):
        content += bytes([kind])
        return content + struct.pack("<I", masked_crc32c()(content))

    data = index.read_bytes()
    entries_end = protobuf.read_varint(data[-48:], 0)[0] - 5
    packed = pa.compress(data[:entries_end], "snappy", asbytes=True)
    pointer = protobuf.varint(0) + protobuf.varint(len(packed))
    pointers = bytes([0, 1, len(pointer)]) + b"z" + pointer + struct.pack("<II", 0, 1)
    footer = (protobuf.varint(len(packed) + 5) + protobuf.varint(len(pointers))) * 2
    blocks = block(packed, compression) + block(pointers, 0)
    index.write_bytes(blocks + footer.ljust(40, b"\0") + data[-8:])


def test_reads_an_index_compressed_with_snappy(folder):
    expected = read_all(folder)
    recompress(folder / "model.ckpt-7.index", 1)
    assert read_all(folder) == expected


def test_refuses_an_unknown_compression(folder):
    recompress(folder / "model.ckpt-7.index", 2)
    with pytest.raises(CorruptCheckpointError, match="unknown compression 2"):
        read_all(folder)
