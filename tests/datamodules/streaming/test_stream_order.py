"""What a stream's steps hold: on any layout, from any stop, in mixtures and in splits."""

import random
from collections import Counter
from itertools import islice

import pytest
import yaml

from relit import RelitError
from relit.datamodules import QADataModule
from relit.datamodules.streaming import shard_formats, shards
from tests.conftest import ROOT
from tests.support import tiny_qa
from tests.support.streams import SUFFIXES, following, ids, on_ranks, stream, write, write_ids

GLOBAL_BATCH = 12
# Ranks and accumulation.
LAYOUTS = [(1, 1), (1, 3), (2, 1), (2, 2), (3, 2), (4, 3), (12, 1)]


def steps(data, ranks, accumulate, epoch, start=0, count=None):
    """Each step's (id, noise) over all ranks."""
    data.batch_size = GLOBAL_BATCH // ranks // accumulate
    loader = following(data.train_dataloader(), epoch, start, accumulate)
    per_rank = on_ranks(ranks, lambda: list(islice(loader, count and count * accumulate)))
    assert len({len(batches) for batches in per_rank}) == 1, "DDP would hang"
    result = []
    for first in range(0, len(per_rank[0]), accumulate):
        mine = [batches[first : first + accumulate] for batches in per_rank]
        real = [batch for batches in mine for batch in batches if not batch["filler"]]
        result.append(sorted(pair for b in real for pair in zip(b["id"], b["noise"], strict=True)))
        assert sum(batches[0]["step_counts"]["loss"] for batches in mine) == len(result[-1])
    return result


def flat(some_steps):
    return [number for step in some_steps for number, _ in step]


@pytest.mark.parametrize("seed", range(12))
def test_each_id_once_and_the_same_steps_on_any_layout_from_any_stop(seed, tmp_path):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 2, 7, 20]) for _ in range(rng.randint(0, 9))] + [1]
    write_ids(tmp_path / "data", sizes, rng.sample(SUFFIXES, 3))
    data = stream(tmp_path / "data", tmp_path, seed=seed, shuffle_window=rng.randint(1, 4))
    epoch = rng.randrange(3)
    unbroken = steps(data, 1, 1, epoch)
    assert sorted(flat(unbroken)) == list(range(sum(sizes)))
    for layout in rng.sample(LAYOUTS, 3):
        assert steps(data, *layout, epoch) == unbroken
    resumed = []
    while len(resumed) < len(unbroken):
        layout = rng.choice(LAYOUTS)
        data.num_workers = rng.choice([0, 0, 1, 3]) if layout[0] == 1 else 0
        resumed += steps(data, *layout, epoch, len(resumed), rng.randint(1, 3))
    assert resumed == unbroken


def test_records_that_give_no_example_or_many(tmp_path):
    rng = random.Random(0)
    records = [{"id": rng.choice([n, -1]), "copies": rng.choice([0, 0, 1, 4])} for n in range(50)]
    path = write(tmp_path / "data.jsonl", records)
    expected = [r["id"] for r in records if r["id"] >= 0 for _ in range(r["copies"])]
    data = stream(path, tmp_path, test=path, eval_batch_size=1)
    unbroken = steps(data, 1, 1, 0)
    assert sorted(flat(unbroken)) == expected
    assert len({noise for step in unbroken for _, noise in step}) == len(expected)
    assert all(sum(n in flat([step]) for step in unbroken) == 1 for n in expected)
    assert steps(data, 4, 3, 0) == unbroken

    loader = data.test_dataloader()
    per_rank = on_ranks(3, lambda: list(loader))
    assert [len(batches) for batches in per_rank] == [17] * 3
    real = [batch for batches in per_rank for batch in batches if not batch["filler"]]
    assert ids(sorted(real, key=lambda batch: batch["index"])) == expected

    barren = stream(write(tmp_path / "barren.jsonl", [{"id": 1, "copies": 0}] * 40), tmp_path)
    with pytest.raises(RelitError, match=r"barren\.jsonl gives no examples"):
        next(iter(barren.train_dataloader()))


def test_every_epoch_is_whole_and_newly_shuffled(tmp_path):
    data = stream(write_ids(tmp_path / "data", [30] * 6), tmp_path, shuffle_window=2)
    loader = data.train_dataloader()
    assert len(ids(following(loader, 0, step=40))) == 20
    epochs = [ids(following(loader, epoch)) for epoch in range(1, 5)]
    assert all(sorted(epoch) == list(range(180)) for epoch in epochs)
    # The first window is two whole shards with their rows mingled, and differs between epochs.
    windows = [frozenset(n // 30 for n in epoch[:60]) for epoch in epochs]
    assert {len(window) for window in windows} == {2} and len(set(windows)) > 1
    assert {n // 30 for n in epochs[0][:15]} == windows[0]
    limited = [tuple(ids(following(loader, epoch, limit=2))) for epoch in range(1, 5)]
    assert len(set(limited)) == 4 and limited[0] == tuple(epochs[0][:8])


def test_the_reads_before_a_resumed_batch_do_not_grow_with_position(tmp_path, monkeypatch):
    data = stream(write_ids(tmp_path / "data", [20] * 30), tmp_path, shuffle_window=2)
    loader, opened, parsed = data.train_dataloader(), {}, Counter()
    open_shard, record = shards.StoredShard.open, shard_formats.json_record

    def opening(shard, cache, ahead=False):
        opened.setdefault(id(cache), (cache, set()))[1].add(shard)
        return open_shard(shard, cache, ahead)

    monkeypatch.setattr(shards.StoredShard, "open", opening)
    monkeypatch.setattr(
        shard_formats, "json_record", lambda *a: parsed.update([step]) or record(*a)
    )
    for step in (0, 75, 149):
        next(iter(following(loader, step=step)))
    assert parsed == {0: 4, 75: 4, 149: 4}
    # This window, and at most the next.
    assert len(opened) == 3 and all(len(some) <= 4 for _, some in opened.values())


def test_the_seven_domains_keep_their_weights_and_repeat_nothing_within_a_pass(tmp_path):
    options = yaml.safe_load((ROOT / "configs/overlays/mixture.yaml").read_text())["data"][
        "init_args"
    ]
    weights = {"cc": 0.67, "c4-rp": 0.15, "book": 0.045, "github": 0.045, "wiki": 0.045}
    weights |= {"arxiv": 0.025, "stackexchange": 0.02}
    sizes = dict(zip(weights, (2000, 900, 3, 500, 40, 1, 77), strict=True))
    for number, (name, size) in enumerate(sizes.items()):
        write_ids(tmp_path / "data" / name, [size // 3, size - size // 3], first=10_000 * number)
    data = stream(tmp_path / "data", tmp_path, **options | {"epoch_size": 4200, "batch_size": 300})
    epochs = [ids(following(data.train_dataloader(), epoch)) for epoch in range(2)]
    for number, (name, size) in enumerate(sizes.items()):
        mine = [[n % 10_000 for n in epoch if n // 10_000 == number] for epoch in epochs]
        assert [len(drawn) for drawn in mine] == pytest.approx([4200 * weights[name]] * 2, abs=2)
        drawn = mine[0] + mine[1]
        passes = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        assert all(len(set(one)) == len(one) for one in passes)
        assert size < 40 or len(passes) == 1 or passes[0][:10] != passes[1][:10]
    assert len({n // 10_000 for n in epochs[0][:300]}) == 7
    # Across the end of the first 4,096, which are mixed together.
    late = steps(data, 3, 2, 1, start=338)
    assert [flat([step]) for step in late] == [
        sorted(epochs[1][start : start + 12]) for start in range(338 * 12, 4200, 12)
    ]


def test_an_epoch_size_cuts_one_source_into_epochs(tmp_path):
    data = stream(write_ids(tmp_path / "data", [5, 7]), tmp_path, epoch_size=8)
    drawn = [n for epoch in range(3) for n in ids(following(data.train_dataloader(), epoch))]
    assert sorted(drawn[:12]) == sorted(drawn[12:]) == list(range(12))


@pytest.mark.parametrize(
    ("sizes", "fractions", "expected"),
    [([40, 0, 60, 1], (0.1, 0.15), [76, 10, 15]), ([2] * 50, (0.29, 0.6), [11, 29, 60])],
)
def test_fractions_give_exact_disjoint_splits(sizes, fractions, expected, tmp_path):
    def splits(seed):
        options = {"val_fraction": fractions[0], "test_fraction": fractions[1], "seed": seed}
        data = stream(write_ids(tmp_path / "data", sizes), tmp_path, **options)
        return [ids(getattr(data, f"{name}_dataloader")()) for name in ("train", "val", "test")]

    train, val, test = splits(0)
    assert [len(train), len(val), len(test)] == expected
    assert sorted(train + val + test) == list(range(sum(sizes))) and val == sorted(val)
    assert splits(0)[1] == val != splits(1)[1]


def test_validation_by_fraction_reads_few_shards(tmp_path):
    data = stream(write_ids(tmp_path / "data", [10] * 60), tmp_path, val_fraction=0.1)
    val = ids(data.val_dataloader())
    assert len(val) == 60 and len({n // 10 for n in val}) == 16


def test_no_context_is_on_both_sides_even_across_a_mixture(tmp_path):
    contexts = tiny_qa.questions(60, longest=30)
    for name in ("a", "b"):
        write(tmp_path / f"data/{name}.jsonl", [r | {"id": name + r["id"]} for r in contexts])
    options = {
        "mixture": {"a.jsonl": 1, "b.jsonl": 2},
        "epoch_size": 9,
        "tokenizer": tiny_qa.tokenizer(),
    }
    data = stream(tmp_path / "data", tmp_path, QADataModule, val_fraction=0.3, **options)
    held_out = ids(data.val_dataloader(), "context")
    train = {record["context"] for _, record in data.train_dataloader()._stream.in_input_order()}
    assert set(Counter(held_out).values()) == {2} and 8 < len(set(held_out)) < 28
    assert train == {record["context"] for record in contexts} - set(held_out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixture": {"a": 1}}, "set epoch_size"),
        ({"mixture": {"a": 1, "b": -1}, "epoch_size": 4}, "weights of at least 0"),
        ({"mixture": {"a": 1}, "streaming": False}, "mixture needs streaming"),
        ({"mixture": {"absent": 1}, "epoch_size": 4}, "absent: no such file"),
        ({"mixture": {"part-000.jsonl": 1}, "epoch_size": 4}, r"000\.jsonl has no records"),
        ({"shuffle_window": 0}, "shuffle_window must be above 0"),
        ({"val_fraction": 0.1}, "raise val_fraction"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(RelitError, match=message):
        stream(write_ids(tmp_path / "data", [0, 3]), tmp_path, **options).setup("fit")
