"""Finding sources and telling when they change. Parsing is in test_formats.py."""

import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import fsspec
import jsonargparse
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from relit import RelitError
from relit.datamodules.sources.reading import Source, find_files, read_records, source_signature

ROWS = [{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def write(path, content=LINES):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return path


def read(source, fields=("text", "label"), **options):
    return [record for _, record in read_records(source, fields=fields, **options)]


def test_a_folder_is_read_in_order_and_skipped_files_are_reported(caplog):
    for name in ["b.jsonl", "a/c.JSONL", "README.md", ".hidden.jsonl", ".git/d.jsonl"]:
        write(f"data/{name}")
    origins = [origin for origin, _ in read_records("data", fields=["text"])]
    assert origins[::2] == ["data/a/c.JSONL, line 1", "data/b.jsonl, line 1"]
    [message] = caplog.messages
    assert "skipped 1 file" in message and "data/README.md" in message


def test_globs_and_lists():
    write("data/a.txt", b"a"), write("data/sub/b.txt", b"b"), write("c[1].txt", b"c")
    assert find_files("./data/**") == ["data/a.txt", "data/sub/b.txt"]
    assert find_files(["data/*.txt", Path("c[1].txt")]) == ["c[1].txt", "data/a.txt"]
    assert find_files("./data/a.txt", [".py"]) == ["./data/a.txt"]
    assert [row["text"] for row in read(["data/sub", "c[1].txt", "data/a*"])] == ["b", "c", "a"]


def test_finding_nothing_is_an_error():
    write("notes/a.md")
    Path("empty").mkdir()
    Path(write("loop/a.jsonl")).with_name("again").symlink_to(".")
    for source, message in [
        ("notes", "no file ends in .json"),
        ("notes/a.md", "unknown format"),
        ("empty", "holds no files"),
        ("*.json", "no such file"),
        ("loop", "links back"),
    ]:
        with pytest.raises(RelitError, match=message):
            read(source)


def test_strings_are_texts_unless_all_name_files():
    write("a.txt", b"inside")
    for texts in (["a.txt", "Why?"], ["", "x" * 5000, "a\0b"], ["and/or"], ["see a.txt"]):
        assert read(texts) == [{"text": text} for text in texts]
    assert read(["a.txt"]) == read([Path("a.txt")]) == [{"text": "inside"}]
    for source in (["a.txt", "typo.txt"], [Path("typo")]):
        with pytest.raises(RelitError, match=r"typo.*no such file"):
            read(source)
    with pytest.raises(RelitError, match="typo: no such file"):
        read(["a.txt", "typo"], fields=["question"])


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_records_in_memory(make):
    rows = [*ROWS, {"text": "NA", "label": None}]
    found = list(read_records(make(rows), fields=["text"], name="train"))
    assert found == [(f"train, item {number}", row) for number, row in enumerate(rows, 1)]


def test_a_data_sets_transform_applies_but_its_tensor_format_does_not():
    dataset = datasets.Dataset.from_dict({"tokens": [[1, 2]]})
    assert read(dataset.with_format("numpy")) == [{"tokens": [1, 2]}]
    changed = dataset.with_transform(lambda batch: {"text": list(map(str, batch["tokens"]))})
    assert read(changed) == [{"text": "[1, 2]"}]
    assert source_signature(changed) != source_signature(dataset)


def test_other_objects_are_refused():
    with pytest.raises(RelitError, match="val: cannot read a dict"):
        read({"text": ["a"]}, name="val")
    with pytest.raises(RelitError, match="val, item 2: expected a record"):
        read([ROWS[0], ("a", "b")], name="val")


def test_columns():
    rows = [{" Passage": "p", "text": "replaced", "LABEL": 1, "other": 2}]
    assert read(rows, columns={"text": "passage"}) == [{"text": "p", "label": 1, "other": 2}]
    swapped = read(ROWS[:1], columns={"text": "label", "label": "text"})
    assert swapped == [{"text": "a", "label": "one"}]
    with pytest.raises(RelitError, match="item 1: `columns` takes 'label' from 'y'"):
        read(ROWS, columns={"label": "y"})
    assert read([{"text": "a"}], columns={"label": "y"}, optional=["label"]) == [{"text": "a"}]
    with pytest.raises(RelitError, match="'passage' is not one of the fields"):
        read(rows, columns={"passage": "text"})
    with pytest.raises(RelitError, match="could each be 'text'"):
        read([{"Text": "a", "TEXT": "b"}])


@pytest.fixture
def hub(monkeypatch):
    calls = []

    def load_dataset(path, config, split):
        calls.append((path, config, split))
        if path == "owner/absent":
            raise FileNotFoundError("not on\nthe hub")
        splits = {key: datasets.Dataset.from_dict({"text": [key]}) for key in ("train", "dev")}
        return splits["dev"] if split else datasets.DatasetDict(splits)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


@pytest.mark.parametrize(
    ("source", "name", "call", "text"),
    [
        ("owner/set-v0.1", "train", ("owner/set-v0.1", None, None), "train"),
        ("owner/set", "val", ("owner/set", None, None), "dev"),
        ("hf:owner/set:dev", "train", ("owner/set", None, "dev"), "dev"),
        ("hf:owner/set:en:", "train", ("owner/set", "en", None), "train"),
        (["hf:owner/set:en:dev[:5]"], "test", ("owner/set", "en", "dev[:5]"), "dev"),
    ],
)
def test_hub_spellings(hub, source, name, call, text):
    assert read(source, name=name) == [{"text": text}]
    assert hub == [call]


def test_hub_errors(hub):
    with pytest.raises(RelitError, match=r"no 'test' split; write hf:owner/set:SPLIT .*train, dev"):
        read("owner/set", name="test")
    with pytest.raises(RelitError, match=r"no such file.*not on the hub"):
        read("owner/absent")


@pytest.mark.parametrize("source", ["data/trian.json", "data/trian", "dta/a.jsno", Path("a/b")])
def test_a_mistyped_path_never_goes_to_the_hub(hub, source):
    write("data/train.json")
    for function in (read, source_signature):
        with pytest.raises(RelitError, match="no such file"):
            function(source)
    assert hub == []


def test_folders_that_the_datasets_library_loads():
    write("set/train.jsonl"), write("set/test.jsonl", b'{"text": "held out", "label": "a"}')
    assert read("hf:set", name="train") == ROWS
    assert read("hf:set:train[1:]") == ROWS[1:]
    before = source_signature("hf:set", name="test")
    assert source_signature("hf:set", name="test") == before != source_signature("hf:set")
    write("set/test.jsonl")
    assert source_signature("hf:set", name="test") != before

    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    assert read("saved", name="test") == read("saved/test") == ROWS


def test_a_files_signature_sees_a_change_that_keeps_size_and_time():
    path = Path(write("data/a.jsonl"))
    before, stat = source_signature("data", [".jsonl"]), path.stat()
    write("data/notes.md")
    assert source_signature(path.absolute()) == source_signature("data", [".jsonl"]) == before
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # the clock may be coarse
        path.write_bytes(LINES.replace(b"one", b"uno"))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert source_signature("data", [".jsonl"]) != before


@pytest.mark.parametrize(
    "make",
    [
        lambda value: [{"tokens": np.insert(np.zeros(5000), 2500, value)}],
        lambda value: [{"tokens": torch.tensor([value])}],
        lambda value: [{"image": Image.new("L", (4, 4), value)}],
        lambda value: pd.DataFrame({"answers": [{"answer_start": np.array([value])}]}),
        lambda value: datasets.Dataset.from_dict({"label": [value]}),
        lambda value: [f"text {value}"],
    ],
)
def test_signatures_in_memory_follow_the_content(make):
    first, same, other = make(1), make(1), make(2)
    assert source_signature(first) == source_signature(same) != source_signature(other)


@pytest.fixture
def server(monkeypatch):
    """Serves `files` with no ranges, and with whatever `headers` a test adds."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = server.files.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            for key, value in ({"Content-Length": len(body)} | server.headers).items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            server.downloads += 1
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.headers, server.downloads = {}, {}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_urls(server):
    server.files["/a.jsonl.gz"] = gzip.compress(LINES)
    server.files["/a.parquet"] = pd.DataFrame(ROWS).to_parquet()
    server.files["/big.jsonl"] = LINES * 40_000
    assert read([f"{server.url}/a.jsonl.gz?download=1", f"{server.url}/a.parquet"]) == ROWS * 2
    assert read(f"{server.url}/big.jsonl") == ROWS * 40_000
    for function in (read, source_signature):
        with pytest.raises(RelitError, match=r"absent\.json: .*404"):
            function(f"{server.url}/absent.json")


def test_a_broken_download_is_an_error(server):
    server.files["/a.jsonl"] = LINES
    server.headers["Content-Length"] = 2 * len(LINES)
    with pytest.raises(RelitError, match=r"cannot be read.*not completed"):
        read(f"{server.url}/a.jsonl")


@pytest.mark.parametrize("etag", [False, True])
def test_changed_http_content_is_not_served_stale(server, etag):
    url, signatures = f"{server.url}/a.txt", []
    server.headers["Last-Modified"] = "Mon, 01 Jan 2024 00:00:00 GMT"
    for text in ("old", "old", "new"):
        server.files["/a.txt"] = text.encode()
        server.headers |= {"ETag": f'"{text}"'} if etag else {}
        signatures.append(source_signature(url))
        assert read(url) == [{"text": text}]
    assert signatures[0] == signatures[1] != signatures[2]
    assert server.downloads == (3 if etag else 6)


def test_folders_and_globs_on_other_file_systems(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/{name}": LINES for name in ("a.jsonl", "b/c.jsonl", ".d.jsonl")})
    assert read(root) == ROWS * 2
    assert read(f"{root}/*.jsonl") == read(f"{root}/a.jsonl") == ROWS
    before = source_signature(root)
    memory.pipe(f"{root}/a.jsonl", LINES * 2)
    assert source_signature(root) != before
    memory.rm(root, recursive=True)


@pytest.mark.parametrize("value", ["a.json", ["a.json", "b.json"], "hf:a/b:test", ROWS])
def test_a_source_is_saved_in_a_config_as_it_was_given(value):
    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--train", type=Source | None)
    dumped = parser.dump(parser.parse_object({"train": value}), format="json")
    assert json.loads(dumped) == {"train": value}
