import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import pytest

from dpt.dataset import imdb, reviews
from tests.dataset.review_files import write_archive, write_folder

JUNK = b"junk " * 9
FILES = {
    "aclImdb/train/neg/0_1.txt": b"Bad, BAD film.\r\nIt's caf\xe9\r\n",
    "aclImdb/train/pos/2_9.TXT": "good café".encode("utf-16"),
    "aclImdb/train/pos/1_8.txt": "\ufeffGood film, good café!".encode(),
    "aclImdb/test/pos/0_7.txt": b"good fun",
    "aclImdb/test/neg/0_2.txt": b"...",
    "aclImdb/train/pos/._1_8.txt": JUNK,
    "aclImdb/train/pos/.DS_Store": JUNK,
    "aclImdb/train/unsup/0_0.txt": JUNK,
    "aclImdb/train/urls_pos.txt": JUNK,
    "__MACOSX/aclImdb/train/neg/._0_1.txt": JUNK,
}
WORDS = {"good": 0, "bad": 1, "café": 2, "film": 3, "<unk>": 4}
TRAIN = [([0, 3, 0, 2], 0), ([0, 2], 0), ([1, 1, 3, 4, 4], 1)]
TEST = [([0, 4], 0), ([], 1)]


@pytest.fixture(autouse=True)
def no_real_mirrors(monkeypatch, tmp_path):
    monkeypatch.setattr(imdb, "_MIRRORS", ())
    monkeypatch.setenv("DPT_CACHE_DIR", str(tmp_path / "cache"))


def read(*source, **options):
    words = imdb.word_dict(*source, **options, cutoff=1)
    splits = imdb.train(words, *source, **options), imdb.test(words, *source, **options)
    assert all(ids.dtype == "int64" for split in splits for ids, _ in split)
    return words, *([(ids.tolist(), label) for ids, label in split] for split in splits)


@pytest.mark.parametrize("inner", ["", "aclImdb"])
def test_a_folder_or_its_parent(tmp_path, inner):
    assert read(str(write_folder(tmp_path, FILES) / inner)) == (WORDS, TRAIN, TEST)


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar", "a.zip"])
@pytest.mark.parametrize("root", ["aclImdb/", "./data/aclImdb/", ""])
def test_an_archive_is_read_in_place(tmp_path, name, root):
    files = {key.replace("aclImdb/", root): content for key, content in FILES.items()}
    archive = write_archive(tmp_path / name, files)
    assert read(archive) == (WORDS, TRAIN, TEST)
    assert list(tmp_path.iterdir()) == [archive]


def test_an_archive_is_read_once_until_it_changes(tmp_path, monkeypatch):
    passes, original = [], reviews.read_archive
    monkeypatch.setattr(reviews, "read_archive", lambda *x: passes.append(x) or original(*x))
    read(write_archive(tmp_path / "a.tar.gz", FILES))
    assert len(passes) == 1
    write_archive(tmp_path / "a.tar.gz", {**FILES, "aclImdb/test/neg/1_1.txt": b"good"})
    assert read(tmp_path / "a.tar.gz")[2] == [*TEST, ([0], 1)]


def test_duplicates_that_were_packed_as_hard_links(tmp_path):
    folder = write_folder(tmp_path, FILES) / "aclImdb"
    (folder / "test/pos/1_7.txt").hardlink_to(folder / "test/pos/0_7.txt")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(folder, "aclImdb")
    assert read(tmp_path / "a.tar") == read(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.tar.gz", lambda data: b"", "is not a .tar.gz.* is empty"),
        ("a.tar.gz", lambda data: b"<html>Not found</html>", "is not a .tar.gz.*<html>"),
        ("a.tar.gz", lambda data: gzip.compress(b"a,b\n"), "is truncated or corrupt"),
        ("a.tar.gz", lambda data: data[: len(data) // 2], "is truncated or corrupt"),
        ("a.tar.gz", lambda data: data[:-8] + bytes(8), "is truncated or corrupt"),
        ("a.tar", lambda data: data[:520], "is truncated or corrupt"),
        ("a.tar", lambda data: data[: 6 * 1024], "is truncated or corrupt"),  # between two files
        ("a.zip", lambda data: data[:-30], "is truncated or corrupt"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, name, damage, message):
    archive = write_archive(tmp_path / name, FILES)
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read(archive)


def test_mistakes(tmp_path):
    partial = {name: content for name, content in FILES.items() if "test/neg" not in name}
    twice = {**FILES, "copy/train/pos/1_8.txt": b"good"}
    whole = write_folder(tmp_path / "whole", FILES)
    for mistake, message in [
        (read, "No IMDB reviews come with dpt.*download=True"),
        (lambda: read(tmp_path / "absent"), "absent does not exist"),
        (lambda: read(whole / "aclImdb/train"), "has no aclImdb"),
        (lambda: read(write_folder(tmp_path / "part", partial)), "no reviews in test/neg"),
        (lambda: read(write_archive(tmp_path / "part.tar", partial)), "no reviews in test/neg"),
        (lambda: read(write_archive(tmp_path / "two.tar", twice)), "several sets"),
        (lambda: imdb.word_dict(whole), "No word occurs over 150 times"),
        (lambda: imdb.train(whole), "must be a dict of word ids"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            mistake()


@pytest.fixture
def served(tmp_path, monkeypatch, no_real_mirrors):
    """The archive on a loopback server."""
    (tmp_path / "served").mkdir()
    archive = write_archive(tmp_path / "served/aclImdb_v1.tar.gz", FILES)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(imdb, "_MIRRORS", (f"http://127.0.0.1:{server.server_port}/",))
        monkeypatch.setattr(imdb, "_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield archive
        server.shutdown()


def test_a_download_is_made_once(served, tmp_path):
    assert read(download=True) == (WORDS, TRAIN, TEST)
    served.unlink()
    assert read(download=True) == read() == read(tmp_path / "cache/imdb")


def test_a_download_with_the_wrong_checksum_is_not_kept(served, tmp_path):
    served.write_bytes(served.read_bytes()[:-1])
    with pytest.raises(OSError, match=r"(?s)Could not download aclImdb_v1.*SHA256"):
        read(tmp_path / "new", download=True)
    assert not list((tmp_path / "new").glob("*"))
