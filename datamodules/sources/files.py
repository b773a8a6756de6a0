"""Finding, opening and fingerprinting local and remote files."""

import glob
import hashlib
import io
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

import fsspec
from fsspec.compression import compr

from relit.run.revisions import pinned
from relit.runtime.errors import RelitError

from .faults import ReadError

logger = logging.getLogger("relit")

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_HUB_FILES = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+(?:@(?:refs/\w+/)?[\w.%-]+)?)(/.*)?")


class Copied(str):
    """A URL that is read from its downloaded copy, so that errors still name the original."""

    copy: Path

    def __str__(self) -> str:
        return self  # So that `str(path)` keeps the copy.


def find_files(
    source: str | Path | Sequence[str | Path], suffixes: Collection[str] | None = None
) -> list[str]:
    """Return the sorted files that a file, folder, glob or URL names, or a list of those.

    Folders are searched to any depth, without their hidden files. Of the files in a folder or
    glob, those that end in none of `suffixes` (such as ".json"; compression and case aside) are
    left out and reported. A file given by name is always returned. Finding none is an error.
    """
    files = []
    for location in [source] if isinstance(source, str | Path) else source:
        found, skipped = list_files(location, suffixes)
        files += found
        if skipped:
            logger.warning(
                "%s: skipped %d file(s) not ending in %s: %s",
                *(location, len(skipped), ", ".join(suffixes or ()), _first_few(skipped)),
            )
    return sorted(files)


def list_files(
    location: str | Path, suffixes: Collection[str] | None
) -> tuple[list[str], list[str]]:
    """Return one location's sorted files with a wanted suffix, and those without."""
    location = _at_its_revision(str(location))
    if not is_url(location):
        location = os.path.expanduser(location)  # noqa: PTH111
    with reporting(location):
        files = _list_remote(location) if is_url(location) else _list_local(location)
    if files == [location]:
        return files, []
    endings = ("",) if suffixes is None else tuple(suffix.lower() for suffix in suffixes)
    found: list[str] = []
    skipped: list[str] = []
    for file in sorted(files):
        (found if _split_compression(file)[0].endswith(endings) else skipped).append(file)
    if skipped and not found:
        raise RelitError(
            f"{location}: no file ends in {', '.join(endings)}; found {_first_few(skipped)}"
        )
    if not found:
        raise RelitError(f"{location}: holds no files")
    return found, skipped


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def matches_local_path(text: str) -> bool:
    """Whether `text`, which may be any string at all, is an existing path or a matching glob."""
    if "\n" in text or "\0" in text:
        return False
    path = os.path.expanduser(text)  # noqa: PTH111
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207


def format_suffix(path: str) -> str:
    """Return ".json" for "A.JSON.gz"."""
    return PurePosixPath(_split_compression(path)[0]).suffix


@contextmanager
def open_file(path: str, seekable: bool = False) -> Iterator[IO[bytes]]:
    """Open a file's decompressed bytes. Any failure inside the block becomes a `RelitError`."""
    compression = _split_compression(path)[1]
    with reporting(path), ExitStack() as stack:
        file = stack.enter_context(open_stored(path))
        if compression:
            file = stack.enter_context(compr[compression](file, mode="rb"))
        if seekable and (compression or (is_http(path) and not isinstance(path, Copied))):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        yield file


def file_signature(path: str, trust_date: bool = False) -> str:
    """Return a string that changes whenever the file's content may have.

    An HTTP file with no ETag is downloaded for it, unless `trust_date` accepts its size and date.
    """
    with reporting(path):
        if not is_url(path):
            # ctime catches a copy that keeps the size and the modification time.
            stat = Path(path).stat()
            return f"{Path(path).absolute()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        filesystem, inner = filesystem_of(path)
        if not is_http(path):
            return f"{path} {filesystem.ukey(inner)}"
        # Over HTTP fsspec's ukey hashes only the URL, and Last-Modified counts whole seconds.
        info = filesystem.info(inner)
        if "ETag" in info or (trust_date and "Last-Modified" in info):
            return f"{path} {info['size']} {info.get('ETag')} {info.get('Last-Modified')}"
        with open_stored(path) as file:
            return f"{path} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _at_its_revision(location: str) -> str:
    """The URL of a hub data set's files, with the run's commit written into it."""
    if match := _HUB_FILES.fullmatch(location):
        repository, revision = pinned(unquote(match[1]), "dataset")
        if revision is not None:
            return f"hf://datasets/{repository}@{quote(revision, safe='')}{match[2] or ''}"
    return location


def _list_local(location: str) -> list[str]:
    literal = os.path.lexists(location)  # A name that exists is no pattern, even with brackets.
    if literal and not Path(location).is_dir():
        return [location]
    matches = [location] if literal else glob.glob(location, recursive=True)  # noqa: PTH207
    if not matches:
        raise FileNotFoundError(location)
    return list({str(file) for match in matches for file in _walk(Path(match))})


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    # Unlike glob and os.walk, this fails on a folder that it may not read.
    if not path.is_dir():
        yield path
        return
    if path.resolve() in above:
        raise RelitError(f"{path}: links back to a folder that holds it; remove the link")
    for child in path.iterdir():
        if not child.name.startswith("."):
            yield from _walk(child, (*above, path.resolve()))


def _list_remote(url: str) -> list[str]:
    if is_http(url):  # HTTP has no listings, and "?" starts a query.
        return [url]
    filesystem, path = filesystem_of(url)
    if filesystem.isfile(path):
        return [url]
    is_folder = filesystem.isdir(path)
    matches = [path] if is_folder else filesystem.glob(path)
    if not matches:
        raise FileNotFoundError(url)
    root = path if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    files = {file for match in matches for file in filesystem.find(match)}
    return [filesystem.unstrip_protocol(file) for file in files if "/." not in file[len(root) :]]


def filesystem_of(url: str) -> tuple[Any, str]:
    options = {}
    if is_http(url):
        from aiohttp import ClientTimeout

        # A download lasts as long as its reader needs, so only silence may time out.
        # trust_env obeys https_proxy, which is the only way out of many clusters.
        timeout = ClientTimeout(total=None, sock_connect=30, sock_read=300)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
    filesystem, path = fsspec.url_to_fs(url, **options)
    filesystem.invalidate_cache()  # A remembered listing would hide a change.
    return filesystem, path


def open_stored(path: str) -> Any:
    """Open a file's bytes as they are stored."""
    if isinstance(path, Copied):
        return path.copy.open("rb")
    if not is_url(path):
        return Path(path).expanduser().open("rb")
    filesystem, inner = filesystem_of(path)
    if not is_http(path):
        return filesystem.open(inner, "rb")
    # One streamed request, since not every server takes ranges. The buffer fills short reads.
    return io.BufferedReader(filesystem.open(inner, "rb", block_size=0), 2**20)


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _split_compression(path: str) -> tuple[str, str | None]:
    """Return ("a.json", "gzip") for "A.JSON.gz"."""
    name = (urlsplit(path).path if is_http(path) else path).lower()
    suffix = PurePosixPath(name).suffix
    if suffix in _COMPRESSIONS:
        return name.removesuffix(suffix), _COMPRESSIONS[suffix]
    return name, None


@contextmanager
def reporting(path: str) -> Iterator[None]:
    """Turn any failure inside the block into a `ReadError` about `path`."""
    try:
        yield
    except RelitError:
        raise
    except FileNotFoundError as error:
        if is_url(path) and error.__cause__:  # fsspec reports any failed request as a missing file
            raise ReadError(f"{path}: cannot be fetched: {one_line(error.__cause__)}") from error
        relative = not is_url(path) and not Path(path).is_absolute()
        where = f" in {Path.cwd()}" if relative else ""
        raise ReadError(f"{path}: no such file or folder{where}") from error
    except Exception as error:  # Each file system and decompressor has exceptions of its own.
        raise unreadable(path, error) from error


def unreadable(origin: str, error: Exception) -> ReadError:
    if isinstance(error, EOFError):
        return ReadError(f"{origin}: the archive is cut short; copy or download it again")
    return ReadError(f"{origin}: cannot be read: {one_line(error)}")


def _first_few(files: list[str]) -> str:
    return ", ".join(files[:5]) + (", ..." if len(files) > 5 else "")
