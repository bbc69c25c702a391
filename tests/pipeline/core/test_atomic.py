import os

import pytest

from stageline.pipeline.core.atomic import replacing


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_link_and_the_permissions_outlast_a_write(tmp_path):
    (path := tmp_path / "file").touch(0o640)
    (link := tmp_path / "link").symlink_to(path)
    mode = path.stat().st_mode
    with replacing(link) as partial:
        partial.write_text("new")
    assert link.is_symlink() and (path.read_text(), path.stat().st_mode) == ("new", mode)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe) as partial:
            partial.write_text("through")
        assert reader.read() == "through" and pipe.is_fifo()
