import errno
import os

import pytest

from dpt.files import write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "file"
    write_atomically(path, lambda draft: draft.write_text("old"))

    def fail(draft):
        draft.write_text("half")
        raise OSError(errno.EIO, "broken", str(draft))

    with pytest.raises(OSError, match="broken") as caught:
        write_atomically(path, fail)
    assert caught.value.filename == str(path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_follow_the_umask_whatever_the_writer_does(tmp_path):
    before = os.umask(0o027)
    try:
        write_atomically(tmp_path / "file", lambda draft: draft.chmod(0o600))
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_a_link_stays_a_link_and_only_files_are_replaced(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", lambda draft: draft.write_text("new"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not a file"):
        write_atomically(tmp_path / "pipe", print)
