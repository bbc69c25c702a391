import math

import pytest

from stageline.pipeline.core.cores import Demand, cpu_quota, share_cores, thread_quota

CPU, GPU = Demand("c", needs_cores=[True]), Demand("g", needs_cores=[False])


def shares(demands, cores, quota=math.inf):
    return [(s.cores, s.threads) for own in share_cores(demands, range(cores), quota) for s in own]


def test_cpu_stages_float_over_the_cores_that_nobody_named_and_split_the_threads():
    assert shares([CPU, GPU, CPU], 3)[::2] == [([0, 1, 2], 1), ([0, 1, 2], 2)]
    assert shares([Demand("a", [True], cores=[0, 1]), CPU], 3) == [([0, 1], 2), ([2], 1)]


def test_replicas_split_their_stages_cores():
    assert shares([Demand("a", [True] * 2, cores=[0, 1, 2, 3])], 8) == [([0, 1], 2), ([2, 3], 2)]
    assert shares([Demand("a", [True] * 2), CPU], 3) == [([0, 1, 2], 1)] * 3


def test_more_stages_than_cores_float_with_one_thread_each():
    assert shares([CPU] * 3, 2) == [([0, 1], 1)] * 3


def test_threads_follow_the_quota():
    assert [threads for _, threads in shares([CPU], 64, quota=1.5)] == [1]
    assert [threads for _, threads in shares([CPU, CPU], 64, quota=6)] == [3, 3]


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/a", {"a/cpu.max": ""}, math.inf),
        ("0::/", {}, math.inf),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "200\n", "cpu/cpu.cfs_period_us": "100\n"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_on_the_way_up(tmp_path, membership, files, quota):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == quota


def test_hyperthreads_count_as_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 4, 5})
    for core in range(8):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{core}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{core % 4},{core % 4 + 4}\n")
    assert thread_quota(tmp_path) == 3
