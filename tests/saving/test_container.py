import errno
import hashlib
import json
import os
import stat

import numpy as np
import pytest
import safetensors.numpy

import minilearn as ml
from minilearn.saving import container, models
from tests.helpers import BASE_X, BASE_Y, flat, logistic


@pytest.fixture
def path(tmp_path):
    ml.save(logistic(2), tmp_path / "model")
    return tmp_path / "model"


def test_every_truncation_and_changed_byte_is_refused(path):
    data = path.read_bytes()
    damaged = [data[:i] for i in range(len(data))] + [data + b"\0"]
    for i, byte in enumerate(data):
        others = {byte ^ 1, byte ^ 32, byte ^ 128, 0, 32, 255} - {byte}
        damaged += [data[:i] + bytes([other]) + data[i + 1 :] for other in others]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ml.FileFormatError):
            ml.load(path)


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\n1,2\n" * 9,
        safetensors.numpy.save({"w": np.ones(2)}),
        (2**62).to_bytes(8, "little") + b"{}",
        with_header(b"[" * 10**6),
        with_header(json.dumps({"__metadata__": {"minilearn": "[" * 10**6}}).encode()),
    ],
    ids=["csv", "safetensors", "huge", "nested", "nested inside"],
)
def test_foreign_and_absurd_files(path, content):
    path.write_bytes(content)
    with pytest.raises(ml.FileFormatError, match="not a file that minilearn saved"):
        ml.load(path)


def test_an_absurd_size_under_a_valid_checksum(path):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    digest = json.loads(json.loads(data[8 : 8 + length])["__metadata__"]["minilearn"])["sha256"]
    header = data[8 : 8 + length].replace(b"[2,1]", b"[2000000000,1000000]")
    blank = with_header(header.replace(digest.encode(), b"0" * 64)) + data[8 + length :]
    path.write_bytes(blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode()))
    with pytest.raises(ml.FileFormatError) as caught:
        ml.load(path)
    assert isinstance(caught.value.__cause__, safetensors.SafetensorError)


@pytest.mark.parametrize(
    "change",
    [
        {"layers": {"": "os.system"}},
        {"layers": {".".join("0" * depth): "Sequential" for depth in range(2000)}},
        {"parameters": {"0.weight": np.zeros((0, 10**12)), "0.bias": np.zeros(1)}},
        {"parameters": {"0.weight": np.full((2, 1), np.nan), "0.bias": np.zeros(1)}},
    ],
)
def test_nonsense_under_a_valid_checksum(path, change):
    container.write(path, "module", {"model": models.describe(logistic(2)) | change})
    with pytest.raises(ml.FileFormatError):
        ml.load(path)


def test_a_newer_format(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", container.FORMAT + 1)
        ml.save(logistic(2), path)
    with pytest.raises(ml.FileFormatError, match="newer version"):
        ml.load(path)


def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ml.save(logistic(5), path)
    assert np.array_equal(flat(ml.load(path)), flat(logistic(2)))
    assert os.listdir(path.parent) == ["model"]
    with pytest.raises(FileNotFoundError, match="folder.*absent"):
        ml.save(logistic(2), path.parent / "absent" / "model")


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_modes_and_links(tmp_path):
    before = os.umask(0o027)
    try:
        ml.save(logistic(2), path := tmp_path / "model")
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    ml.save(logistic(5), tmp_path / "link")
    assert (ml.load(path).input_width, path.stat().st_mode & 0o777) == (5, 0o600)


def unsupported(*arguments, **keywords):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_file_system_without_chmod_saves_and_keeps_a_private_file_private(path, monkeypatch):
    path.chmod(0o600)
    monkeypatch.setattr(os, "chmod", unsupported)
    ml.save(logistic(5), path)
    assert (ml.load(path).input_width, path.stat().st_mode & 0o777) == (5, 0o600)


def test_a_file_system_that_cannot_sync_a_folder_takes_checkpoints(path, monkeypatch):
    def fsync_of_files_only(descriptor, fsync=os.fsync):
        return (unsupported if stat.S_ISDIR(os.fstat(descriptor).st_mode) else fsync)(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_of_files_only)
    trainer = ml.Trainer(logistic(1), ml.BCELoss(), ml.SGD(0.1), [ml.Checkpoint(path)])
    trainer.fit(BASE_X, BASE_Y, epochs=3)
    assert np.array_equal(flat(ml.load(path)), flat(trainer.model))


@pytest.mark.parametrize(("character", "count"), [("x", 100_000_000), ('"', 26_000_000)])
def test_a_header_too_large_to_read_is_refused_and_leaves_the_old_file(path, character, count):
    """A quotation mark is escaped twice, so it takes four bytes."""
    with pytest.raises(ValueError, match="Nothing was saved.*at most 100,000,000"):
        container.write(path, "module", {"levels": character * count})
    assert np.array_equal(flat(ml.load(path)), flat(logistic(2)))
    assert os.listdir(path.parent) == ["model"]


def test_arrays_in_any_order_and_plain_safetensors(path):
    array = np.arange(12.0).reshape(3, 4)
    views = [array.T, array[::-1, ::2], np.broadcast_to(1.0, (2, 2)), np.array(5.0)]
    container.write(path, "module", {"views": views})
    for view, back in zip(views, container.read(path)[1]["views"]):
        assert np.array_equal(view, back)
    assert np.array_equal(safetensors.numpy.load_file(path)["views/0"], array.T)
