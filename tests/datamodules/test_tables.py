"""Tables as they are published: with quotes of either kind, with no header, in several columns."""

import csv
import gzip
import io
import json
import random
from collections import Counter
from pathlib import Path

import jsonargparse
import pytest

from relit import RelitError
from relit.datamodules import Seq2SeqDataModule
from relit.datamodules.sources import limits
from relit.datamodules.sources.faults import BadRecord
from relit.datamodules.sources.naming import ReadOptions
from relit.datamodules.sources.reading import read_records, read_source
from tests.support import tiny_seq2seq
from tests.support.streams import stream

LEADING_QUOTE = 'source\ttarget\n"No," she said.\tShe refused.\nIt rains.\tIt is dry.\n'
OVER_TWO_ROWS = (
    'source\ttarget\n"We will stay.\tWir bleiben.\nThat is final."\tFest.\n"Yes."\tJa.\n'
)
COLA = "ab01\t1\t\tThe cat slept.\nab01\t0\t*\tCat the slept.\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, text):
    Path(name).write_bytes(text.encode())
    return name


def read(name, content, fields=("text", "label"), **options):
    return [record for _, record in read_records(saved(name, content), fields=fields, **options)]


@pytest.fixture(params=[False, True], ids=["loaded", "streamed"])
def pairs(request, tmp_path):
    def read_pairs(name, content, **options):
        options |= {"tokenizer": tiny_seq2seq.tokenizer("t5"), "streaming": request.param}
        data = stream(None, tmp_path, Seq2SeqDataModule, test=saved(name, content), **options)
        (batch,) = data.test_dataloader()
        return list(zip(batch["source"], batch["references"], strict=True))

    return read_pairs


def test_quotes_are_text_where_only_that_reading_is_valid(pairs):
    expected = [('"No," she said.', ["She refused."]), ("It rains.", ["It is dry."])]
    assert pairs("a.tsv", LEADING_QUOTE) == expected
    with pytest.raises(RelitError, match=r"line 2: a cell starts .*`quoting: none`"):
        pairs("a.tsv", LEADING_QUOTE, quoting="csv")


def test_a_table_with_two_valid_readings_needs_the_option(pairs):
    with pytest.raises(RelitError, match=r"a.tsv, line 2: .* 2 rows .* 3 .*csv` or `quoting: none"):
        pairs("a.tsv", OVER_TWO_ROWS)
    sources = [source for source, _ in pairs("a.tsv", OVER_TWO_ROWS, quoting="none")]
    assert sources == ['"We will stay.', 'That is final."', '"Yes."']
    assert len(pairs("a.tsv", OVER_TWO_ROWS, quoting="csv")) == 2


def test_where_only_the_quotes_differ_they_enclose_cells(pairs):
    assert pairs("a.tsv", 'source\ttarget\n"Yes."\tJa.\n') == [("Yes.", ["Ja."])]


def test_one_column_named_csv_is_csv_but_says_so_if_in_doubt(caplog):
    assert read("a.csv", 'text\n"a\nb"\n') == [{"text": "a\nb"}]
    assert "`quoting: none`" in caplog.text
    with pytest.raises(RelitError, match="`quoting: none`"):
        read("a.tsv", 'text\n"a\nb"\n')


def test_the_reading_with_fewer_faults_wins_and_an_unclosed_quote_spoils_one_line():
    def outcomes(name, content):
        found = read_source(saved(name, content), ReadOptions(["text", "label"]), "")
        return [r.origin if isinstance(r, BadRecord) else r["text"] for _, r in found]

    plain = 'text\tlabel\n"a" b\t1\nragged\n"c\t1\nd\t0\n'
    assert outcomes("a.tsv", plain) == ['"a" b', "a.tsv, line 3", '"c', "d"]
    quoted = 'text,label\n"a, b",1\n"c,1\nd,0\n"e,\nf",1\n"g, h",0\n'
    assert outcomes("a.csv", quoted) == ["a, b", "a.csv, line 3", "d", "e,\nf", "g, h"]


def test_numbered_columns_mean_no_header(pairs):
    columns = {"source": 3, "target": 1}
    expected = [("The cat slept.", ["1"]), ("Cat the slept.", ["0"])]
    assert (
        pairs("a.tsv", COLA, columns=columns) == pairs("a.txt", COLA, columns=columns) == expected
    )
    with pytest.raises(RelitError, match=r"no header names .* numbers from 0, as in {source: 0}"):
        pairs("a.tsv", COLA)
    with pytest.raises(RelitError, match=r"columns: {source: 0, target: 1}"):
        pairs("a.txt", COLA)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_delimiter_of_a_csv_file_with_no_header(delimiter):
    content = f'1{delimiter}"a, b; c"\n\n0{delimiter}d\n'
    found = read("a.csv", content, columns={"text": 1, "label": 0})
    assert found == [{"text": "a, b; c", "label": "1"}, {"text": "d", "label": "0"}]


def test_numbered_columns_that_cannot_be_right(caplog):
    for columns, cause in [
        ({"text": 4}, "asks for column 4"),
        ({"text": 0, "label": "y"}, "mixes names and numbers"),
        ({"text": -1}, "a number from 0"),
        ({"text": []}, "a number from 0"),
    ]:
        with pytest.raises(RelitError, match=cause):
            read("a.tsv", COLA, columns=columns)
    with pytest.raises(RelitError, match=r"line 3: 5 cell\(s\), but the first rows have 4"):
        read("a.tsv", COLA + "a\tb\tc\td\te\n", columns={"text": 3})
    read("a.tsv", "Text\tLabel\na\t1\n", columns={"text": 0})
    assert "looks like a header" in caplog.text


def test_a_config_tells_a_column_number_from_a_name_that_is_one():
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(Seq2SeqDataModule, "data")
    parsed = parser.parse_args(["--data.columns", '{a: 0, b: "0", c: [1, "1"]}'])
    assert parsed.data.columns == {"a": 0, "b": "0", "c": [1, "1"]}
    assert read("a.csv", "0,1\nred,x\n", columns={"text": "0"}) == [{"text": "red", "1": "x"}]


def test_several_columns_are_joined_or_listed(pairs):
    records = [
        {"instruction": "Add.", "input": "1, 2", "a": "3", "b": "three", "c": None},
        {"instruction": "Greet.", "input": "", "a": "Hello", "b": "Hi", "c": "Hey"},
    ]
    columns = {"source": ["instruction", "Input"], "target": "a", "true_labels": ["a", "b", "c"]}
    found = pairs("a.json", json.dumps(records), columns=columns)
    assert found == [("Add.\n\n1, 2", ["3", "three"]), ("Greet.", ["Hello", "Hi", "Hey"])]
    with pytest.raises(RelitError, match="takes 'source' from 'inputs'"):
        pairs("a.json", json.dumps(records), columns=columns | {"source": ["a", "inputs"]})


def random_table(rng):
    """Its file name, its content, its rows, and the quoting with which it was written."""
    quoting, delimiter = rng.choice(["csv", "none"]), rng.choice(",;\t|")
    name = "a.tsv" if delimiter == "\t" else "a.csv"
    pieces = ["a", "b ", '"', '"', '""', "é", "text", *",;\t|", "\n", "\r\n"]
    if quoting == "none":
        pieces = [piece for piece in pieces if piece != delimiter and "\n" not in piece]
    header = ["text", "label", "more"][: rng.randint(1 if name == "a.tsv" else 2, 3)]
    rows = [["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in header] for _ in range(4)]
    rows = [row for row in rows if any(map(str.strip, row))]
    out = io.StringIO()
    if quoting == "csv":
        style = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(out, delimiter=delimiter, quoting=style).writerows([header, *rows])
    else:
        out.writelines(delimiter.join(row) + "\n" for row in [header, *rows])
    return name, out.getvalue(), [dict(zip(header, row, strict=True)) for row in rows], quoting


def test_no_written_row_is_lost_or_merged_and_the_option_gives_all_back():
    rng, seen = random.Random(0), Counter()
    for _ in range(1500):
        name, content, rows, quoting = random_table(rng)
        assert read(name, content, quoting=quoting) == rows
        try:
            found = read(name, content)
        except RelitError as error:
            assert "`quoting: csv` or `quoting: none`" in str(error)
            seen[quoting, "asked"] += 1
        else:
            assert found == rows if quoting == "csv" else len(found) == len(rows)
            seen[quoting, "read"] += 1
    assert len(seen) == 4 and seen["csv", "asked"] < seen["csv", "read"] / 10


@pytest.mark.parametrize("suffix", ["txt", "csv", "json", "jsonl"])
def test_endless_blank_lines_are_refused(suffix, monkeypatch):
    monkeypatch.setattr(limits, "BLANK_LINES", 1000)
    Path(name := f"a.{suffix}.gz").write_bytes(gzip.compress(b"\n" * 10**6))
    with pytest.raises(RelitError, match="line 1001: more than 1,000 lines in a row are blank"):
        list(read_records(name, fields=["text"]))
