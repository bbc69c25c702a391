import os
from hashlib import sha256

import pytest

from stageline.pipeline.bundle.artifact import Digest
from stageline.pipeline.remote.store import Store


def listing(**contents):
    return {n: Digest(sha256=sha256(c).hexdigest(), size=len(c)) for n, c in contents.items()}


def upload(store, **contents):
    """The names that had to be sent."""
    with store.receiving(listing(**contents)) as delivery:
        for name in delivery.missing:
            delivery.write(name, contents[name][:1])
            delivery.write(name, contents[name][1:])
        delivery.finish()
        assert all((delivery.folder / n).read_bytes() == c for n, c in contents.items())
        return list(delivery.missing)


def test_files_are_kept_by_content_and_the_least_recently_used_give_way(tmp_path):
    store, a, b, c = Store(tmp_path, limit=250), b"a" * 100, b"b" * 100, b"c" * 100
    assert upload(store, a=a, b=b, empty=b"") == ["a", "b", "empty"]
    for file in (tmp_path / "files").iterdir():
        os.utime(file, (0, 0))
    assert upload(store, renamed=a) == []
    assert upload(store, c=c) == ["c"]
    assert upload(Store(tmp_path, limit=250), a=a, b=b) == ["b"]


def test_what_is_in_use_counts_and_stays(tmp_path):
    store = Store(tmp_path, limit=150)
    with store.receiving(listing(a=b"a" * 100)), pytest.raises(OSError, match="--cache-size"):
        upload(store, b=b"b" * 100)
    assert upload(store, b=b"b" * 100) == ["b"]


def test_a_damaged_file_is_asked_for_again_and_a_wrong_one_is_not_kept(tmp_path):
    store = Store(tmp_path, limit=100)
    upload(store, a=b"right")
    (kept,) = (tmp_path / "files").iterdir()
    kept.chmod(0o600)
    kept.write_bytes(b"wrong")
    with store.receiving(listing(a=b"right")) as delivery:
        with pytest.raises(ValueError, match="than was announced"):
            delivery.write("a", b"too long")
        delivery.write("a", b"wrong")
        with pytest.raises(ValueError, match="does not match"):
            delivery.finish()
    assert upload(store, a=b"right") == ["a"]


def test_what_a_dead_process_held_is_dropped(tmp_path):
    (left := tmp_path / "held/left").mkdir(parents=True)
    (left / "a").write_bytes(bytes(100))
    Store(tmp_path, limit=100)
    assert not left.exists()
