import os

from stageline.pipeline.core.state import CacheTensor
from stageline.pipeline.stages.kv_cache import KvCache
from stageline.pipeline.stages.step import Row
from tests.support.observe import resident_bytes


def test_resident_memory_follows_the_tokens_that_are_held():
    tensors = [CacheTensor("", "", "float32", 8, 128, True)] * 16  # 64 KiB for each token
    before, cache = resident_bytes(os.getpid()), KvCache(tensors, rows=64, context=32_768)

    def grown():
        return (resident_bytes(os.getpid()) - before) / 2**20

    rows = [Row(place, stamp=1) for place in (5, 40)]
    for row in rows:
        for view in cache.views(cache.line_up([row], 0)):
            view[:, :, :256] = row.place
    cache.commit(rows, 256)
    assert cache.bytes == 32 << 20 and 30 < grown() < 38
    moved = cache.views(cache.line_up(rows, first=8))
    assert moved[-1][:, -1, 255, -1].tolist() == [5, 40] and 30 < grown() < 38
    for row in rows:
        cache.free(row.place)
    assert cache.bytes == 0 and grown() < 6
