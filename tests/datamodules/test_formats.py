"""Files as people save them give the clean file's records, or one line that names the cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relit.configs
from relit import RelitError
from relit.datamodules.sources.lines import read_lines
from relit.datamodules.sources.reading import read_records

QA = ("id", "question", "context", "answers")
TEXTS = ["NA", "null", "007", "1,50", "2024-01-02", "a\tb\u2028c\x85d", "\ufeffe", ' "f"; ', "g\nh"]
ROWS = [{"text": text, "label": str(number)} for number, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, fields=("text", "label"), **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [record for _, record in read_records(name, fields=fields, **options)]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([["text", "label"], *(row.values() for row in rows)])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def squad(*questions):
    return json.dumps({"data": [{"paragraphs": [{"context": "ab", "qas": questions}]}]})


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "array.JSON": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "a.tsv": table(ROWS, delimiter="\t", lineterminator="\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_text_stays_text(name, bom):
    assert read(name, bom + FILES[name]) == ROWS


@pytest.mark.parametrize("suffix", ["gz", "GZ", "bz2", "xz", "zst"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", LINES.encode()), ("a.parquet", parquet(ROWS))], ids=["", "pq"]
)
def test_archives_whole_joined_and_truncated(suffix, name, content):
    path = f"{name}.{suffix}"
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write(content)
    packed = Path(path).read_bytes()
    assert read(path) == ROWS
    if name == "a.jsonl":
        assert read(path, packed * 2) == ROWS * 2
    with pytest.raises(RelitError, match=f"{path}.*cut short"):
        read(path, packed[:-9])


@pytest.mark.parametrize(
    "content",
    [
        " Text ,LABEL\na b,1\n",
        "My text export\n\ntext,label\n\na b,1\n,\n",
        "Text,,\n,,\ntext,label,\na b,1,\n",
        "sep=;\r\ntext;label\r\na b;1",
        "text,label\ra b,1\r",
        'text, label\n"a b", 1\n',
        "\n" * 99 + "text|label\na b|1\n",
    ],
)
def test_untidy_tables(content):
    assert read("a.csv", content) == [{"text": "a b", "label": "1"}]


def test_a_header_is_found_by_the_users_names_and_a_title_is_reported(caplog):
    found = read("a.csv", "Title\nReview;x\na, b;1\n", columns={"text": "review"})
    assert found == [{"text": "a, b", "x": "1"}]
    assert caplog.messages == ["a.csv: skipped 1 line(s) above the header"]


def test_one_column_with_long_and_empty_cells():
    texts = ["x" * 500_000, "", "a;b"]
    assert read("a.csv", f'text\n{texts[0]}\n""\n\na;b\n') == [{"text": text} for text in texts]


def test_plain_text():
    lines = ["a\u2028b\rc\x0cd", "", " \ufeffe ", "f"]
    content = "\ufeff{}\r\n{}\n{}\n{}".format(*lines)
    for ending in ("", "\n"):
        assert read("a.txt", content + ending) == [{"text": line} for line in lines]
    assert list(read_lines(Path("a.txt"))) == lines


def test_suspicious_files_are_reported(caplog):
    assert read("a.json", "") == read("a.csv", "\n") == read("b.csv", "text\n") == []
    assert read("a.txt", "a\rb") == [{"text": "a\rb"}]
    assert caplog.text.count("holds no records") == 3 and "CR alone" in caplog.text


def test_squad_is_flattened():
    answers = [{"text": "a", "answer_start": 0}, {"text": "b", "answer_start": 1}]
    content = squad(
        {"id": "x", "question": "q", "answers": answers, "is_impossible": False},
        {"id": 2, "question": "q", "is_impossible": True, "plausible_answers": answers},
        {"id": "z", "question": "q"},
        {"id": "t", "question": "q", "answers": ["a"]},
    )
    shared = {"question": "q", "context": "ab"}
    assert read("a.json", content, QA) == [
        {"id": "x", **shared, "answers": {"text": ["a", "b"], "answer_start": [0, 1]}},
        {"id": 2, **shared, "answers": {"text": [], "answer_start": []}},
        {"id": "z", **shared},
        {"id": "t", **shared, "answers": {"text": ["a"], "answer_start": [None]}},
    ]


@pytest.mark.parametrize(
    ("name", "content", "origin"),
    [
        ("a.jsonl", LINES, "a.jsonl, line 17"),
        ("a.json", json.dumps(ROWS), "a.json, item 9"),
        ("a.json", squad({"id": "56be4d", "question": "q"}), "a.json, question 56be4d"),
        ("a.csv", 'Title\ntext\n"a\nb"\n"c\nd"\n', "a.csv, line 5"),
        ("a.parquet", parquet(ROWS), "a.parquet, row 9"),
    ],
    ids=range(5),
)
def test_origins(name, content, origin):
    read(name, content)
    assert list(read_records(name, fields=["text"]))[-1][0] == origin


BAD_FILES = [
    ("a.txt", b"fine\n" * 9000 + b"caf\xe9\n", "line 9001: byte 0xe9 is not UTF-8"),
    ("a.csv", "text\na".encode("utf-16"), "line 1: byte 0xff is not UTF-8"),
    ("a.txt.gz", b"plain", "line 1: cannot be read: Not a gzipped file"),
    ("a.txt", gzip.compress(b"packed"), "line 1: byte 0x8b is not UTF-8"),
    ("a.parquet", parquet(ROWS)[:-20], "cannot be read"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": \n{}', "line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"\n{"text": "b"}', "line 1: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n[1]', "line 2: expected a record"),
    ("a.jsonl", r'{"text": "a\ud83d"}', "line 1: 'text' holds half a character"),
    ("a.json", '[\n{"text": "a"},\n]', "line 3: not valid JSON"),
    ("a.json", "[" * 100_000, "line 1: JSON cannot be read"),
    ("a.json", '{"rows": []}', "has the keys ['rows']"),
    ("a.json", '{"data": {}}', "'data' must be a list"),
    ("a.json", '{"data": [{"title": "t"}]}', "article 1: SQuAD's layout needs 'paragraphs'"),
    ("a.json", squad("q"), "article 1, paragraph 1, question 1: expected an object"),
    ("a.json", squad({"id": "x", "question": "q", "answers": [7]}), "question x, answer: exp"),
    ("a.json", squad({"question": "q", "is_impossible": "false"}), "must be true or false"),
    ("a.csv", "text,label\na,b,1\n", "line 2: 3 cell(s), but the header has 2"),
    ("a.csv", "text,label,\na,b,1\n", "line 2: 3 cell(s), but the header has 2"),
    ("a.csv", "text,label\na,1\nb\n", "line 3: 1 cell(s)"),
    ("a.csv", 'text,label\n"a,1\n"b, c",2\n', "line 2: a cell starts with a double quote"),
    ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.csv", "text,label\na,1\ntext,label\n", "line 3: the header appears again"),
    ("a.csv", "review,stars\na,1\n", "no header names any of text, label"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[c for *_, c in BAD_FILES])
def test_bad_files_get_one_line(name, content, cause):
    with pytest.raises(RelitError) as caught:
        read(name, content)
    message = str(caught.value)
    assert message.startswith(name) and cause in message and "\n" not in message


def test_reading_is_lazy():
    Path("a.json").write_text('{"text": "a"}\n{"text": "b"}\nbroken')
    assert next(read_records("a.json", fields=["text"])) == ("a.json, line 1", {"text": "a"})


def test_squad_dev_has_its_published_counts(shared_data):
    records = read(shared_data / "squad/dev-v2.0.rebuilt.json", fields=QA)
    assert len(records) == 11_873
    assert sum(not record["answers"]["text"] for record in records) == 5_945


def test_the_bundled_sample_is_consistent():
    folder = Path(relit.configs.__file__).parent / "samples"
    train, test = (read(folder / f"qa-{part}.json", fields=QA) for part in ("train", "test"))
    assert len({record["id"] for record in train + test}) == len(train + test) == 80
    assert not {record["context"] for record in train} & {record["context"] for record in test}
    for record in train + test:
        [text], [start] = record["answers"]["text"], record["answers"]["answer_start"]
        assert record["context"][start:].startswith(text)
