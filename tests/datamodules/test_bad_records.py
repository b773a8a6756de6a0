"""`bad_records`, at every stage of the work, loaded and streamed. Whole runs are in end_to_end/."""

import errno
import gzip
import json
from dataclasses import dataclass

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from relit import RelitError
from relit.datamodules import (
    BaseDataModule,
    CausalLMDataModule,
    ImageDataModule,
    QADataModule,
    Seq2SeqDataModule,
)
from tests.support import tiny_causal, tiny_qa, tiny_seq2seq
from tests.support.streams import Ids, following, ids, on_ranks, stream, write

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["loaded", "streamed"])


@dataclass(eq=False, repr=False, kw_only=True)
class Fussy(Ids):
    """Encoding refuses the id 100, per-example work the ids from 200, and the disk fails at 300."""

    def example_schema(self, split):
        return pa.schema({"id": pa.int64(), "origin": pa.string()})

    def encode_records(self, records, split, notes):
        notes["seen"] += len(records)
        if any(record["id"] == 100 for record in records):
            raise RelitError("cannot be encoded")
        return super().encode_records(records, split, notes)

    def transform_example(self, example, rng, split):
        if example["id"] == 300:
            raise RelitError("cannot be read") from OSError(errno.EIO, "Input/output error")
        if example["id"] >= 200:
            raise RelitError("cannot be drawn")
        return super().transform_example(example, rng, split)


FAULTS = [
    (b'{"id": ', "not valid JSON"),
    (b'{"id": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
    (b'{"name": 1}', "'id' is missing"),
    (b'{"id": 100}', "cannot be encoded"),
    (b'{"id": 200, "copies": 2}', "cannot be drawn"),
]


def with_faults(path, faults):
    """Each is followed by three good records, and the first stands on line 1."""
    lines = []
    for number, (line, _) in enumerate(faults):
        lines += [line, *(b'{"id": %d}' % (3 * number + n) for n in range(3))]
    path.write_bytes(b"\n".join(lines))
    return path


@both_ways
@pytest.mark.parametrize("fault", FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_refusal_names_the_place_and_the_option_whatever_is_cached(streaming, fault, tmp_path):
    path = with_faults(tmp_path / "a.jsonl", [fault])

    def epoch(policy):
        data = stream(path, tmp_path, Fussy, streaming=streaming, bad_records=policy)
        return sorted(ids(data.train_dataloader()))

    for _ in range(2):
        with pytest.raises(RelitError, match=f"a.jsonl, line 1: .*{fault[1]}.*`bad_records: skip`"):
            epoch("stop")
        assert epoch("skip") == [0, 1, 2]


@both_ways
def test_all_are_found_with_their_places_and_causes(streaming, tmp_path):
    path = with_faults(tmp_path / "a.jsonl", FAULTS)
    found = stream(path, tmp_path, Fussy, streaming=streaming).find_bad_records()
    assert [bad.origin for bad in found] == [f"{path}, line {4 * n + 1}" for n in range(5)]
    assert all(cause in bad.cause for bad, (_, cause) in zip(found, FAULTS, strict=True))
    (tmp_path / "b.jsonl").write_text('{"name": 1}\n' * 3)
    all_bad = stream(tmp_path / "b.jsonl", tmp_path, Fussy, streaming=streaming)
    assert len(all_bad.find_bad_records()) == 3


def test_encoding_faults_keep_their_places_in_a_fraction_and_after_a_move(tmp_path):
    records = [{"id": 100 if n % 7 == 3 else n} for n in range(70)]
    for name in "ab":
        path = write(tmp_path / f"{name}.jsonl", records)
        data = stream(path, tmp_path, Fussy, streaming=False, val_fraction=0.5, bad_records="skip")
        found = [bad.origin for split in ("train", "val") for bad in data.find_bad_records(split)]
        assert set(found) == {f"{path}, line {n + 1}" for n in range(3, 70, 7)}
        data.setup("fit")
        assert sum(prepared.notes["seen"] for prepared in data._prepared.values()) == 60


@pytest.mark.parametrize("workers", [0, 2])
def test_in_a_stream_a_bad_record_keeps_its_slot(workers, tmp_path):
    def steps(name, bad, **options):
        records = [bad if n % 4 == 1 else {"id": n} for n in range(21)]
        data = stream(write(tmp_path / name, records), tmp_path, Fussy, batch_size=1, **options)
        batches = on_ranks(2, lambda: list(following(data.train_dataloader(), accumulate=2)))
        return [[b["filler"] or (b["id"], b["noise"]) for b in rank] for rank in batches]

    blank = steps("blank.jsonl", {"id": -1})
    for name, bad in (("parsing", {}), ("encoding", {"id": 100}), ("drawing", {"id": 200})):
        assert steps(f"{name}.jsonl", bad, bad_records="skip", num_workers=workers) == blank


def test_a_loaded_file_is_the_same_data_as_its_cleaned_copy(tmp_path):
    def state(path):
        data = stream(path, tmp_path, Fussy, streaming=False, bad_records="skip")
        return data.train_dataloader().state_dict()

    clean = write(tmp_path / "clean.jsonl", [{"id": n} for n in range(9)])
    assert state(with_faults(tmp_path / "a.jsonl", FAULTS[:3])) == state(clean)


@both_ways
@pytest.mark.parametrize("bad", [{}, {"id": 100}, {"id": 200}])
@pytest.mark.parametrize("good", [0, 4])
def test_a_source_that_is_mostly_bad_is_an_error(streaming, bad, good, tmp_path):
    path = write(tmp_path / "a.jsonl", [bad] * 5 + [{"id": n} for n in range(good)])
    data = stream(path, tmp_path, Fussy, streaming=streaming, bad_records="skip")
    with pytest.raises(RelitError, match=r"a.jsonl is mostly bad.*such as .*a.jsonl, line \d"):
        list(data.train_dataloader())


def test_one_bad_source_of_a_mixture_is_noticed_early(tmp_path):
    write(tmp_path / "data/good.jsonl", [{"id": 1}] * 50)
    write(tmp_path / "data/wrong.jsonl", [{"name": 1}] * 5000)
    options = {"mixture": {"good.jsonl": 4, "wrong.jsonl": 1}, "epoch_size": 1000}
    data = stream(tmp_path / "data", tmp_path, bad_records="skip", batch_size=50, **options)
    with pytest.raises(RelitError, match=r"the source 'wrong.jsonl' of .* is mostly bad"):
        list(data.train_dataloader())
    assert len(data.find_bad_records(sample=1000)) == 200


@both_ways
def test_a_failed_read_is_never_skipped(streaming, tmp_path):
    def epoch(source, task=Fussy):
        list(
            stream(
                source, tmp_path, task, streaming=streaming, bad_records="skip"
            ).train_dataloader()
        )

    good = [{"id": n} for n in range(9)]
    with pytest.raises(RelitError, match="line 10: cannot be read"):
        epoch(write(tmp_path / "a.jsonl", [*good, {"id": 300}]))
    cut = write(tmp_path / "a.jsonl.gz", good)
    cut.write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(RelitError, match="cut short"):
        epoch(cut)
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    photos = write(tmp_path / "b.jsonl", [{"image": "a.png"}] * 3 + [{"image": "gone.png"}])
    with pytest.raises(RelitError, match=r"line 4: .*gone.png: no such file"):
        epoch(photos, ImageDataModule)
    (tmp_path / "a.txt").write_bytes(gzip.compress(b"red\n" * 9))
    with pytest.raises(RelitError, match="line 1: byte 0x8b"):
        epoch(tmp_path / "a.txt", CausalLMDataModule)


def test_only_an_error_that_the_work_itself_met_is_a_failed_read(tmp_path):
    class Opening(Ids):
        def parse_record(self, record, labelled):
            try:
                return super().parse_record(record, (tmp_path / record.get("file", "a")).stat())
            except OSError:
                raise RelitError("has no file") from None

    (tmp_path / "a").touch()
    try:
        raise FileNotFoundError(errno.ENOENT, "the caller's own")
    except FileNotFoundError:
        assert len(stream([{"id": 1}, {}], tmp_path, Opening).find_bad_records()) == 1
    with pytest.raises(RelitError, match="item 1: has no file"):
        stream([{"id": 1, "file": "b"}], tmp_path, Opening).find_bad_records()


def bad_files(folder):
    """Each has one bad record: the task, its options, the file, its good records, and the place."""
    words, t5 = {"tokenizer": tiny_causal.tokenizer()}, {"tokenizer": tiny_seq2seq.tokenizer("t5")}
    qa = tiny_qa.WINDOWS | {"tokenizer": tiny_qa.tokenizer()}

    def saved(name, content):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        return folder / name

    yield CausalLMDataModule, words, saved("a.txt", b"red one\ncaf\xe9\nred two\n"), "line 2"
    yield CausalLMDataModule, words, saved("a.csv", b"text\nred one\na,b\nred two\n"), "line 3"
    tokens = [{"tokens": [2, 3]}, {"tokens": [2, 999]}, {"tokens": [4, 5]}]
    yield CausalLMDataModule, words, write(folder / "a.parquet", tokens), "row 2"
    cells = pa.array([b"red one", b"\xff", b"red two"]).view(pa.string())
    parquet.write_table(pa.table({"text": cells}), folder / "b.parquet")
    yield CausalLMDataModule, words, folder / "b.parquet", "row 2"
    tree = b'[{"type": "Str", "value": "red"}]\n'
    yield (
        CausalLMDataModule,
        words | {"format": "py150"},
        saved("t.json", b"[1]\n" + tree * 2),
        "line 1",
    )
    for name, text in (("a", b"red one"), ("b", b"caf\xe9"), ("c", b"red two")):
        saved(f"documents/{name}.md", text)
    yield CausalLMDataModule, words | {"format": "documents"}, folder / "documents", "b.md, line 1"
    sides = {"source": saved("en", b"red\nred\nred\n"), "target": saved("de", b"red\n\xff\nred\n")}
    yield Seq2SeqDataModule, t5, sides, "en, line 2"
    answers = [{"text": "red", "answer_start": 0}]
    asked = [{"id": key, "question": "red", "answers": answers} for key in "ab"]
    for name, odd in (("repeated", asked[0]), ("malformed", {"id": "a", "question": 7})):
        paragraph = {"context": "red stone", "qas": [asked[0], odd, asked[1]]}
        content = json.dumps({"data": [{"paragraphs": [paragraph]}]}).encode()
        yield QADataModule, qa, saved(f"{name}.json", content), "question a"
    saved("photos/b.png", b"no picture")
    for name in "ac":
        Image.new("RGB", (9, 9)).save(folder / f"photos/{name}.png")
    yield ImageDataModule, {}, folder / "photos", "b.png"


@both_ways
def test_each_task_and_format_gets_past_a_bad_record(streaming, tmp_path):
    for task, options, source, place in bad_files(tmp_path):
        options = options | {"test": source, "streaming": streaming, "bad_records": "skip"}
        data = stream(None, tmp_path, task, **options)
        assert len(ids(data.test_dataloader(), "index")) == 2, source
        (bad,) = data.find_bad_records("test")
        assert bad.origin.endswith(place)


def test_a_users_own_data_set_may_refuse_an_item():
    class Items:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 1:
                raise RelitError("is spoilt")
            return index

    data = BaseDataModule(test=Items(), bad_records="skip", collator=list)
    assert list(data.test_dataloader()) == [[0, 2, 3, 4]]
    assert list(map(str, data.find_bad_records("test"))) == ["the test data, example 2: is spoilt"]
