"""Shards from real servers on loopback: HTTP, and S3 through s3fs."""

import os
import threading
import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from relit import RelitError
from relit.datamodules.sources import transfer
from relit.datamodules.sources.reading import read_records
from relit.datamodules.streaming.shard_cache import _FetchingThread
from tests.support.streams import SUFFIXES, following, ids, stream, write_ids, write_mds


class Handler(SimpleHTTPRequestHandler):
    """Takes no ranges and sends no ETag. `faults` lists what goes wrong with a path's requests."""

    def do_GET(self):
        self.server.downloads[self.path] += 1
        faults = self.server.faults.get(self.path)
        self.fault = faults.pop(0) if faults else None
        if isinstance(self.fault, int):
            return self.send_error(self.fault)
        return super().do_GET()

    def copyfile(self, source, target):
        content = source.read()
        changed = {"drop": content[: len(content) // 2], "garble": content[::-1]}
        target.write(changed.get(self.fault, content))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(transfer, "SECONDS_BEFORE_RETRY", (0.001, 0.002, 0.004))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def http(tmp_path):
    """Serves `tmp_path / "data"`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "data"))
    server.downloads, server.faults = Counter(), {}
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def s3(monkeypatch):
    from moto.server import ThreadedMotoServer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    filesystem = fsspec.filesystem("s3")
    assert filesystem.s3.meta.endpoint_url == endpoint
    filesystem.mkdir("corpus")
    yield filesystem
    filesystem.clear_instance_cache()
    server.stop()


def mds(folder, count, rows=10, first=0):
    shards = [[{"id": first + n * rows + row} for row in range(rows)] for n in range(count)]
    return write_mds(folder, shards, {"id": "int"}, zipped=True)


def urls(http, folder):
    return [f"{http.url}/{path.name}" for path in sorted(folder.iterdir())]


def cached_sizes(folder):
    sizes = []
    for entry in (folder / "shards").glob("*.arrow"):
        try:
            sizes.append(entry.stat().st_size)
        except FileNotFoundError:
            continue
    return sizes


def test_http_gives_the_local_order_and_workers_share_each_download(http, tmp_path):
    folder = write_ids(tmp_path / "data", [9, 0, 4, 11, 6], SUFFIXES)
    loader = stream(urls(http, folder), tmp_path, num_workers=2).train_dataloader()
    http.downloads.clear()
    assert ids(loader) == ids(stream(folder, tmp_path).train_dataloader())
    assert list(http.downloads.values()) == [1] * 4
    assert len(ids(stream(urls(http, folder), tmp_path).train_dataloader())) == 30
    assert list(http.downloads.values()) == [1] * 4


def test_dropped_connections_and_bad_answers_are_retried(http, tmp_path, caplog):
    folder = write_ids(tmp_path / "data", [50, 50])
    http.faults = {"/part-000.jsonl": ["drop", 503]}  # While counting.
    loader = stream(urls(http, folder), tmp_path).train_dataloader()
    http.faults["/part-001.jsonl"] = ["drop", "garble", 500]
    assert sorted(ids(loader)) == list(range(100))
    assert not any(http.faults.values()) and caplog.text.count("trying again") == 5


def test_an_index_is_retried_like_its_shards(http, tmp_path):
    mds(tmp_path / "data", 2)
    http.faults = {"/index.json": [503, "drop"]}
    assert sorted(ids(stream(f"{http.url}/", tmp_path).train_dataloader())) == list(range(20))
    assert not http.faults["/index.json"]


def test_a_shard_that_stays_bad_stops_the_run_with_its_url(http, tmp_path):
    mds(tmp_path / "data", 1)
    loader = stream(f"{http.url}/", tmp_path).train_dataloader()
    path = "/shard.00000.mds.zstd"
    for fault, cause in (("garble", "is corrupt"), ("drop", "cannot be read"), (404, "no such")):
        http.faults = {path: [fault] * 20}
        with pytest.raises(RelitError, match=f"{http.url}{path}: {cause}"):
            list(loader)
        # A fetch still under way would use up the next round's faults.
        for thread in threading.enumerate():
            if isinstance(thread, _FetchingThread):
                thread.join(timeout=60)
    # Once in the background and once when due; an answer of "absent" is not doubted.
    assert len(http.faults[path]) >= 18


def test_the_next_window_is_fetched_ahead(http, tmp_path):
    mds(tmp_path / "data", 6)
    batches = iter(stream(f"{http.url}/", tmp_path, shuffle_window=2).train_dataloader())
    next(batches)
    deadline = time.monotonic() + 60
    while len(cached_sizes(tmp_path)) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sum("shard" in path for path in http.downloads) == len(cached_sizes(tmp_path)) == 4


def test_a_cache_far_smaller_than_the_corpus(http, tmp_path, caplog):
    mds(tmp_path / "data", 40, rows=100)
    limit = 7000  # Three shards; one takes about 1,900 bytes.
    options = {"shuffle_window": 2, "batch_size": 50, "shard_cache_gb": limit / 1e9}
    seen, peak = [], 0
    for batch in stream(f"{http.url}/", tmp_path, **options).train_dataloader():
        seen += batch["id"]
        peak = max(peak, sum(cached_sizes(tmp_path)))
    assert sorted(seen) == list(range(4000)) and 0 < peak <= limit
    assert sum(http.downloads.values()) < 50

    options |= {"shard_cache_gb": 1e-9, "num_workers": 2}  # Not even one shard fits.
    loader = stream(f"{http.url}/", tmp_path, **options).train_dataloader()
    assert ids(following(loader, step=60)) == seen[3000:]
    assert "in use beyond shard_cache_gb" in caplog.text


def test_a_mixture_of_mds_folders_over_http_which_also_load_whole(http, tmp_path):
    for name, first in (("cc", 0), ("c4-rp", 100)):
        mds(tmp_path / "data" / name, 2, first=first)
    data = stream(http.url, tmp_path, mixture={"cc": 3, "c4-rp": 1}, epoch_size=16)
    assert Counter(n // 100 for n in ids(data.train_dataloader())) == {0: 12, 1: 4}
    assert len(list(read_records(f"{http.url}/cc/", fields=["id"]))) == 20


@pytest.mark.slow
def test_s3_with_workers_a_small_cache_and_a_changed_shard(s3, tmp_path):
    write_ids(tmp_path / "data/web", [20] * 5, SUFFIXES)
    mds(tmp_path / "data/books", 4, rows=25, first=100)
    s3.put(f"{tmp_path}/data/", "corpus/v1", recursive=True)
    options = {"shuffle_window": 2, "shard_cache_gb": 3e-6, "batch_size": 10}
    local = ids(stream(tmp_path / "data", tmp_path / "local", **options).train_dataloader())
    loader = stream("s3://corpus/v1", tmp_path, num_workers=2, **options).train_dataloader()
    assert ids(loader) == local and sorted(local) == list(range(200))
    assert len(cached_sizes(tmp_path)) < 9

    s3.pipe("corpus/v1/web/part-000.jsonl", b'{"id": 1}\n' * 20)
    changed = stream("s3://corpus/v1", tmp_path / "another node", **options).train_dataloader()
    with pytest.raises(RelitError, match=r"s3://corpus/v1/web/part-000\.jsonl has changed"):
        changed.load_state_dict(loader.state_dict())
    s3.rm_file("corpus/v1/books/shard.00001.mds.zstd")
    with pytest.raises(RelitError, match=r"s3://corpus/v1/books/shard\.00001.*NoSuchKey"):
        list(changed)
