import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loading_fakes import Shards, describe, drop_all, drop_odd, reject

from gencore.data import Sample, scan
from gencore.data.batches import Batches
from gencore.data.loader import streamed
from gencore.data.loader.streamed import StreamFeed
from gencore.data.order import ShareFilter
from gencore.errors import UserError
from gencore.processes.world import World
from gencore.settings import RunConfig
from gencore.training import may_overfit

MANY = 534_275


def make(source, transform=describe, **options):
    return Batches(source, transform, World(), **{"global_batch_size": 4, "seed": 0} | options)


def take(batches, steps):
    micros = [next(batches)[0] for _ in range(steps)]
    return [row for m in micros for row in zip(m["id"].tolist(), m["noise"].tolist(), strict=True)]


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any),
    ranks=st.integers(1, 3),
    workers=st.integers(1, 3),
)
def test_readers_share_each_epoch_without_overlap_and_none_hangs(lengths, ranks, workers):
    source, epochs = Shards(lengths), ([], [])
    for rank in range(ranks):
        for worker in range(workers):
            feed = StreamFeed(source, describe, None, 0, 1, rank, ranks, workers)
            for chunk in feed.read(worker, workers):
                if chunk.cursor.epoch > 1:
                    break
                epochs[chunk.cursor.epoch].extend(chunk.batch["id"].tolist())
    assert sorted(epochs[0]) == sorted(epochs[1]) == source.labels()


def test_shards_and_samples_are_shuffled_anew(monkeypatch):
    monkeypatch.setattr(streamed, "BUFFER_SAMPLES", 8)
    batches = make(source := Shards([20] * 10))
    source.opened.clear()
    labels = [label for label, _ in take(batches, 100)]
    assert sorted(labels[:200]) == sorted(labels[200:]) == source.labels()
    assert source.opened[:10] != source.opened[10:20]
    assert [label for label in labels[:200] if label < 20] != list(range(20))
    assert batches.samples_per_epoch is None


@pytest.mark.parametrize(("workers", "done"), [(0, 1), (0, 9), (0, 40), (2, 13)])
def test_resume_is_exact(workers, done, monkeypatch):
    monkeypatch.setattr(streamed, "BUFFER_SAMPLES", 5)
    source = Shards([30, 0, 7, 18, 25, 11, 40], bad={4, 30_002}, broken={2})
    source.may_lack_shards, options = True, {"keep": drop_odd, "workers": workers}
    with make(source, **options) as whole, make(source, **options) as resumed:
        take(whole, done)
        resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
        assert take(resumed, 30) == take(whole, 30)
        assert resumed.state_dict() == whole.state_dict()
        assert {"broken_shards", "filtered/odd"} < resumed.counts().keys()


def test_resume_opens_only_the_current_shards():
    take(first := make(Shards([20] * MANY)), 53)
    resumed = make(source := Shards([20] * MANY))
    resumed.load_state_dict(first.state_dict())
    source.opened.clear()
    assert take(resumed, 1) == take(first, 1)
    assert len(source.opened) == 2


def test_resume_with_other_readers_loses_nothing_and_says_so(capsys):
    source = Shards([8] * 20)
    with make(source, workers=2) as first:
        before = {label for label, _ in take(first, 19)}
        resumed = make(source)
        resumed.load_state_dict(first.state_dict())
    assert "shard 9 of 20" in capsys.readouterr().err
    assert before | {label for label, _ in take(resumed, 24)} == set(source.labels())


@pytest.mark.parametrize(
    ("length", "broken", "options", "message"),
    [
        (100, (), {"keep": drop_all}, "20,000 dropped by min_size"),
        (100, (), {"transform": reject}, "it has no caption"),
        (0, range(MANY), {}, "20 × the connection was lost"),
        (0, (), {}, "200 empty"),
    ],
)
def test_a_huge_stream_of_nothing_is_refused_early(length, broken, options, message):
    source = Shards([length] * MANY, broken=broken)
    with pytest.raises(UserError, match=message):
        make(source, **options)
    assert len(source.opened) <= 200


def test_a_held_out_share_is_never_trained_on_and_is_the_same_at_any_address():
    source = Shards([40] * 3)
    batches = scan(source, describe, batch_size=120, keep=ShareFilter(0.25, True, None))
    held_out = set(next(batches)["id"].tolist())
    trained = {
        label for label, _ in take(make(source, val_share=ShareFilter(0.25, False, None)), 60)
    }
    assert 15 < len(held_out) < 45 and trained == set(source.labels()) - held_out
    places = ("https://a.org/x/", "/data/", "(a command, withheld) ")
    keep = ShareFilter(0.5, True, None)
    assert len({str([keep(Sample(f"{p}0.tar/{n}")) for n in range(40)]) for p in places}) == 1


@pytest.mark.parametrize(("length", "expected"), [(30, True), (10**9, False)])
def test_a_streams_size_is_estimated_for_the_guard_against_overfitting(length, expected):
    config = RunConfig(max_steps=1000, global_batch_size=10)
    assert may_overfit(config, Shards([0, length, length]), "--augment") == expected


def test_a_stream_that_dries_up_ends_the_run():
    batches = make(source := Shards([4] * 3))
    source.lengths, source.broken = [0] * 3, range(3)
    with pytest.raises(UserError, match="the connection was lost"):
        next(batches)
