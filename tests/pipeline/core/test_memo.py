import errno
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from stageline.common.arrays import STRING
from stageline.pipeline.core import cache, fingerprint, memo
from stageline.pipeline.core.fingerprint import SourceFile, code_digest
from stageline.pipeline.core.memo import remember
from stageline.pipeline.core.plan import CPU, Part, Placement, TensorSpec

CONTENT = bytes(range(256)) * 16


@pytest.fixture
def is_made(tmp_path):
    """Asks for a value and a file, which always have to be right, and says if they were made."""
    numbers = count()

    def ask(key="key", sources=(), content=CONTENT, meanwhile=lambda: None):
        folder, made = tmp_path / f"out{next(numbers)}", []

        def make():
            made.append(meanwhile())
            folder.mkdir()
            (folder / "file").write_bytes(content)
            return len(content)

        assert remember(key, make, [*map(SourceFile, sources)], folder) == len(content)
        assert {each.name: each.read_bytes() for each in folder.iterdir()} == {"file": content}
        return bool(made)

    return ask


def entries():
    return sorted(cache.folder(memo.KIND).glob("*"))


def test_the_parts_of_a_plan_come_back_as_they_were():
    part = Part("p", ["x"], ["y"], types=(STRING, np.dtype("f2")))
    spec, placement = TensorSpec("é", STRING, (None, "n", 2)), Placement(CPU, [0])
    value = [part, (spec, placement, math.inf, b"\0\xff"), {1: {"tuple": None}}]
    remember("key", lambda: value)
    assert remember("key", pytest.fail) == value


def test_arrays_in_a_key_count_by_type_shape_and_every_value(is_made):
    zeros, other = np.zeros(5000, "f"), np.eye(1, 5000, 2500, "f")[0]
    keys = [zeros, other, zeros.view("i"), zeros[None], *(np.array([s], object) for s in "ab")]
    assert all(is_made(key) for key in keys)
    assert not any(is_made(key.copy()) for key in keys)


@pytest.mark.parametrize("place", [0, 5000, -1])
def test_a_source_counts_by_its_bytes_alone(is_made, tmp_path, monkeypatch, place):
    monkeypatch.setattr(fingerprint, "_BLOCK", 2048)
    monkeypatch.setattr(fingerprint, "_READ", 512)
    (source := tmp_path / "source").write_bytes(data := bytearray(10_000))
    assert is_made(sources=[source])
    assert not is_made(sources=[shutil.copy(source, tmp_path / "copy")])
    before, data[place] = source.stat(), 1
    source.write_bytes(data)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_made(sources=[source])


def test_nothing_is_kept_of_a_source_or_code_that_changes_meanwhile(is_made, tmp_path, monkeypatch):
    (source := tmp_path / "source").write_text("old")
    is_made(sources=[source], meanwhile=lambda: source.write_text("newer"))
    is_made(meanwhile=lambda: monkeypatch.setattr(memo, "code_digest", lambda: "edited"))
    assert not entries()


def test_other_code_does_not_find_an_entry(is_made, monkeypatch):
    is_made()
    monkeypatch.setattr(memo, "_CODE", "edited")
    assert is_made()


def test_the_code_includes_every_module_and_the_versions_of_libraries(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprint, "_LIBRARIES", ["library"])
    monkeypatch.setattr(fingerprint, "__file__", tmp_path / "pipeline/core/fingerprint.py")
    (tmp_path / "pipeline").mkdir()
    digests = set()
    for name in "library/__init__.py", "library-2.dist-info/RECORD", *["pipeline/a/b/c.py"] * 2:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(len(digests)))
        digests.add(code_digest())
    assert len(digests) == 4 and code_digest() in digests


def test_code_without_source_counts_by_its_bytecode_or_gets_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "__file__", tmp_path / "pipeline/core/fingerprint.pyc")
    with pytest.raises(OSError):  # as in a ZIP file
        code_digest()
    (tmp_path / "pipeline").mkdir()
    before = code_digest()
    (tmp_path / "pipeline/a.pyc").write_text("newer")
    assert code_digest() != before


def test_damage_anywhere_in_an_entry_costs_only_time(is_made, monkeypatch):
    monkeypatch.setattr(memo, "code_digest", lambda: memo._CODE)
    is_made(content=b"weights")
    (entry,) = entries()
    whole = entry.read_bytes()
    for i, byte in enumerate(whole):
        entry.write_bytes(whole[:i] + bytes([byte ^ 1 << i % 8]) + whole[i + 1 :])
        is_made(content=b"weights")
    for length in range(0, len(whole), 50):
        entry.write_bytes(whole[:length])
        assert is_made(content=b"weights")
    assert not is_made(content=b"weights")


def test_an_entry_under_another_name_or_of_another_user_is_not_used(is_made, monkeypatch):
    is_made("a", content=b"a")
    is_made("b", content=b"b")
    first, second = entries()
    first.rename(spare := first.with_name("spare"))
    second.rename(first)
    spare.rename(second)
    assert is_made("a", content=b"a") and is_made("b", content=b"b")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert is_made("a", content=b"a")


def test_only_the_owner_can_read_the_cache(is_made):
    is_made()
    (entry,) = entries()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]


@pytest.mark.parametrize("bound", [("MAX_BYTES", 2.5 * len(CONTENT)), ("MAX_ENTRIES", 2)])
def test_the_least_recently_used_gives_way(is_made, monkeypatch, bound):
    monkeypatch.setattr(memo, *bound)

    def later(key):
        for entry in entries():  # the clock of a file system is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        return is_made(key)

    assert [*map(later, "abacab")] == [True, True, False, True, False, True]
    assert len(entries()) == 2


def test_room_is_made_first_so_killed_starts_do_not_fill_the_disk(is_made, monkeypatch):
    def killed(source, *_):
        sizes.append(sum(entry.stat().st_size for entry in entries()))
        (cache.folder(memo.KIND) / f"half{len(sizes)}").write_bytes(source.read())
        raise OSError

    sizes = []
    monkeypatch.setattr(memo, "MAX_BYTES", 2.5 * len(CONTENT))
    monkeypatch.setattr(shutil, "copyfileobj", killed)
    assert all(is_made() for _ in range(5))
    assert max(sizes) + len(CONTENT) <= memo.MAX_BYTES


def test_an_entry_that_is_evicted_while_it_is_read_stays_whole(is_made, monkeypatch):
    is_made()
    extract = memo._extract
    monkeypatch.setattr(memo, "_extract", lambda *a: entries()[0].unlink() or extract(*a))
    assert not is_made() and not entries()


def test_what_is_larger_than_the_cache_is_not_kept_or_even_read(is_made, tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "MAX_BYTES", 2 * len(CONTENT))
    is_made("small")
    is_made("large", content=3 * CONTENT)
    (source := tmp_path / "source").write_bytes(3 * CONTENT)
    monkeypatch.setattr(fingerprint, "_hash_block", pytest.fail)
    is_made(sources=[source])
    assert len(entries()) == 1 and not is_made("small")


def test_a_disk_that_is_full_or_nearly_so_gets_nothing(is_made, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", full)
        is_made()
    usage = shutil.disk_usage(".")._replace(free=1.5 * len(CONTENT))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    is_made()
    assert not entries()


def test_a_cache_that_cannot_be_made_is_done_without(is_made, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert is_made() and is_made()


def test_two_at_once_leave_one_whole_entry(is_made):
    both = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda _: is_made(meanwhile=both.wait), range(2)))
    assert len(entries()) == 1 and not is_made()
