import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpt.dataset import mnist
from tests.dataset.idx_files import encode, write_folder

IMAGES = "train-images-idx3-ubyte"


@pytest.fixture(autouse=True)
def no_real_mirrors(monkeypatch):
    monkeypatch.setattr(mnist, "_MIRRORS", ())


def test_the_bundled_sample_is_balanced_and_its_splits_are_apart():
    distinct = set()
    for split, each in ((mnist.train(), 400), (mnist.test(), 100)):
        images, labels = map(np.array, zip(*split, strict=True))
        assert (images.shape, images.dtype) == ((10 * each, 1, 28, 28), "float32")
        assert (images.min(), images.max(), labels.dtype) == (0, 1, "int64")
        assert np.bincount(labels).tolist() == [each] * 10
        distinct |= {image.tobytes() for image in images}
    assert len(distinct) == 5000


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_folder_of_idx_files(tmp_path, suffix):
    pixels, labels = write_folder(tmp_path, suffix=suffix)
    for split in (mnist.train(tmp_path), mnist.test(str(tmp_path))):
        assert_allclose([image[0] for image, _ in split], pixels / 255, rtol=1e-7)
        assert_array_equal([label for _, label in split], labels)


def test_a_file_that_was_unpacked_under_its_old_name(tmp_path):
    write_folder(tmp_path)
    (tmp_path / IMAGES).rename(tmp_path / f"{IMAGES}.gz")
    assert len(mnist.train(tmp_path)) == 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:10], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "has more data"),
        (lambda data: b"<html>Not found</html>", "is not an IDX file"),
        (lambda data: data[:4] + b"\xff" * 12, "claims shape"),
        (lambda data: gzip.compress(data)[:-100], "is truncated or corrupt"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "is truncated or corrupt"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    write_folder(tmp_path)
    (tmp_path / IMAGES).write_bytes(damage((tmp_path / IMAGES).read_bytes()))
    with pytest.raises(ValueError, match=f"{IMAGES} {message}.*copy it again"):
        mnist.train(tmp_path)


def test_files_that_do_not_belong_together(tmp_path):
    pixels, _ = write_folder(tmp_path)
    (tmp_path / IMAGES).write_bytes(encode(pixels[:5]))
    with pytest.raises(ValueError, match=r"5 images, but .* 6 labels"):
        mnist.train(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent is not a folder.*download=True"):
        mnist.train(tmp_path / "absent")


@pytest.fixture
def served(tmp_path, monkeypatch, no_real_mirrors):
    """The folder behind the second of two mirrors on a loopback server. The first has nothing."""
    folder = tmp_path / "served"
    folder.mkdir()
    write_folder(folder, suffix=".gz")
    sums = {file.stem: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(mnist, "_MIRRORS", (f"{address}gone/", address))
        monkeypatch.setattr(mnist, "_SHA256", sums)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DPT_CACHE_DIR", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


def test_a_download_is_made_once(served, tmp_path):
    assert len(mnist.train(download=True)) == 6
    assert (tmp_path / "cache" / "mnist" / f"{IMAGES}.gz").is_file()
    (served / f"{IMAGES}.gz").unlink()
    assert len(mnist.train(download=True)) == 6
    assert len(mnist.train()) == 4000


def test_a_download_with_the_wrong_checksum_is_not_kept(served, tmp_path):
    write_folder(served, count=7, suffix=".gz")
    with pytest.raises(OSError, match=f"(?s)Could not download {IMAGES}.*404.*SHA256"):
        mnist.train(tmp_path / "new", download=True)
    assert not list((tmp_path / "new").glob("*"))
