import pytest
from loading_fakes import Numbers, Shards, Vectorised, describe, drop_all, drop_odd, reject

from gencore.data.scan import scan
from gencore.errors import RunError, UserError
from gencore.processes.world import World


def rows(source, ranks=1, **options):
    worlds = [World(rank=rank, size=ranks) for rank in range(ranks)]
    batches = [b for w in worlds for b in scan(source, describe, w, batch_size=4, **options)]
    assert all(batch["key"] == batch["name"] for batch in batches)
    return sorted(
        r for b in batches for r in zip(b["id"].tolist(), b["noise"].tolist(), strict=True)
    )


@pytest.mark.parametrize("source", [Numbers(23, bad={2}), Shards([23, 0], bad={2})])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (30, 0)])
def test_each_usable_sample_comes_once(source, ranks, workers):
    found = rows(source, ranks, workers=workers, keep=drop_odd)
    assert [label for label, _ in found] == [0, *range(4, 23, 2)]
    assert found == rows(source, keep=drop_odd)


@pytest.mark.parametrize(
    ("source", "transform"), [(Numbers(15, bad={2}), describe), (Numbers(15), Vectorised([2]))]
)
def test_only_the_last_batch_is_short_and_skips_are_reported(source, transform, capsys):
    batches = list(scan(source, transform, batch_size=4))
    assert [b["id"].tolist() for b in batches] == [
        [0, 1, 3, 4],
        [5, 6, 7, 8],
        [9, 10, 11, 12],
        [13, 14],
    ]
    assert batches[-1]["key"] == ["n13", "n14"]
    messages = capsys.readouterr().err
    assert "skipped n2" in messages and "Read 14 samples of numbers: 1 skipped" in messages


@pytest.mark.parametrize("keep", [None, drop_odd])
def test_limit_is_a_fixed_subset_from_all_over(keep):
    labels = [label for label, _ in rows(Numbers(1000), limit=100, keep=keep)]
    assert len(set(labels)) == 100 and len({label // 100 for label in labels}) == 10
    assert len({label % 10 for label in labels}) >= 5
    assert labels == [label for label, _ in rows(Numbers(1000), 3, limit=100, keep=keep, seed=5)]


def test_a_whole_pass_fails_with_a_shard_unless_that_is_allowed():
    source = Shards([3, 2], broken={0})
    with pytest.raises(RunError, match=r"not read whole, as 1 shard.*skip-broken-shards"):
        rows(source)
    source.may_lack_shards = True
    assert len(rows(source)) == 5


def test_limit_on_a_stream_counts_over_ranks():
    source = Shards([9, 2, 30, 0, 5])
    found = rows(source, limit=17, keep=drop_odd)
    assert len(found) == 17 and found == rows(source, 3, limit=17, keep=drop_odd)


@pytest.mark.parametrize("source", [Numbers(3), Shards([3])])
def test_nothing_usable_is_an_error_on_every_rank(source):
    with pytest.raises(UserError, match="3 dropped by min_size"):
        scan(source, describe, World(rank=4, size=5), batch_size=2, keep=drop_all)
    with pytest.raises(UserError, match="no caption"):
        scan(source, reject, batch_size=2)
