"""Where a rank finds its heads among a source's ranks."""

from itertools import product

import pytest

from engine.cache.layout import KVLayout
from engine.parallel.shard import Shard, divides_kv


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 6, 8])
def test_every_rank_gets_exactly_its_heads_from_a_source_of_any_size(heads):
    layout = KVLayout(heads, layers=1, page_size=1, head_dim=1, item_bytes=1)
    whole = [(head, half) for head in range(heads) for half in "kv"]
    sizes = [size for size in range(1, 25) if divides_kv(heads, size)]
    for source, reader in product(sizes, sizes):
        asked = set()
        for rank in range(reader):
            page = [None] * layout.per_rank(reader).page_bytes
            for run in layout.head_runs(Shard(rank, reader), source):
                theirs = whole[Shard(run.rank, source).kv_heads(heads, 2)]
                page[run.local : run.local + run.size] = theirs[run.remote : run.remote + run.size]
                asked.add(run.rank)
            assert page == whole[Shard(rank, reader).kv_heads(heads, 2)]
        if reader == source:
            assert len(asked) == source, "copies of a head share the load"
