"""Listing and reading files on other machines, through fsspec. No failure here is ever taken for a missing file."""

import io
from collections.abc import Callable, Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from sae_pipeline.config.paths import without_secrets
from sae_pipeline.engine.hub.errors import refusal
from sae_pipeline.engine.hub.urls import HubAddress
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import DataError, first_line

T = TypeVar("T")
FIRST_WAIT_SECONDS = 0.5
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_VERSION_KEYS = ("blob_id", "md5Hash", "ETag", "etag", "xet_hash", "Content-MD5", "Last-Modified", "mtime", "created")

_SMALLEST_REQUEST = 1 << 18
_LARGEST_REQUEST = 1 << 24
_MOST_FIRST_BLOCKS = 64


class RemoteError(DataError):
    """It fails the step, where a fault of a local disk would only keep one file out."""


class Entry(NamedTuple):
    path: str
    """Relative to the URL. A folder's ends in a slash."""
    size: int = 0
    digest: str = ""
    changed_ns: int = 0
    has_version: bool = True


class Remote:
    """One URL. A repository of the hub is pinned to a commit."""

    def __init__(self, url: str, where: str, store: Store | None = None, *, read_only: bool = True) -> None:
        """Without a store, nothing is pinned or listed, and only `system` and `attempt` are of use."""
        self._url = url
        self._where = where
        self._store = store
        self._read_only = read_only
        self._protocol = url.partition(":")[0].lower()
        self.is_http = self._protocol in ("http", "https")
        self._gives_ranges: bool | None = None
        self._address = HubAddress.parse(url)
        self._listings: dict[str, list[Entry]] = {}

    @cached_property
    def commit(self) -> str | None:
        if self._address is None or self._store is None:
            return None
        kind, name, revision, _ = self._address

        def resolve() -> str:
            from huggingface_hub import HfApi

            ask = lambda: HfApi().repo_info(name, repo_type=kind, revision=revision and unquote(revision))  # noqa: E731
            return str(self.attempt(ask).sha)

        question = ["revision", f"{kind or 'model'}s/{name}", revision]
        return str(
            (self._store.pinned(question) or resolve()) if self._read_only else self._store.pin(question, resolve)
        )

    @cached_property
    def _base(self) -> str:
        if self._address is None or self._store is None:
            return self._url
        return f"hf://{self._address.repository}@{self.commit}{self._address.rest}"

    @cached_property
    def system(self) -> Any:
        import fsspec

        try:
            options: dict[str, Any] = {} if self.commit else {"use_listings_cache": False}
            if self.is_http:
                from aiohttp import ClientTimeout

                client = {"trust_env": True, "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=120)}
                options |= {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}}
            return fsspec.url_to_fs(self._base, skip_instance_cache=True, **options)[0]
        except (ImportError, ValueError) as error:
            extra = _EXTRAS.get(self._protocol)
            if extra:
                fix = f"Install `sae-pipeline[{extra}]`"
            else:
                fix = f"{first_line(error)}. Correct the URL"
            raise RemoteError(f"{self._where}: there is no driver for {self._protocol}://. {fix}.") from None

    def entries(self, folder: str = "") -> list[Entry]:
        """What a folder holds, sorted. A URL that is one file gives one entry with no path."""
        assert self._store is not None
        if folder not in self._listings:
            saved = self._store.cache(f"listings/{fingerprint(self._base, folder)}.v1.json")
            found = durable.read_json(saved) if self.commit else None
            if found is None:
                found = {"entries": sorted(self.attempt(lambda: list(self._list(folder)), folder))}
                if self.commit and not self._read_only:  # a commit never changes, so no tick asks again
                    durable.write_json(saved, found)
            self._listings[folder] = [Entry(*entry) for entry in found["entries"]]
        return self._listings[folder]

    def _list(self, folder: str) -> Iterator[Entry]:
        """Folder by folder, since fsspec's own recursion passes over folders that fail."""
        url = self.locate(folder)
        if not folder and not url.endswith("/") and (info := self.system.info(url))["type"] == "file":
            yield self._entry("", info)
            return
        for info in self.system.ls(url, detail=True):
            name = info["name"].rstrip("/").rpartition("/")[2]
            is_folder = info["type"] == "directory"
            if self.is_http:  # an index page gives only links
                if "?" in name or "#" in name or info["name"].rstrip("/") != url + name:
                    continue
                info = info if is_folder else self.system.info(info["name"])
            if is_folder and not url.rstrip("/").endswith("://" + info["name"].rstrip("/")):
                yield Entry(f"{folder}{name}/")
            elif not is_folder and not info["name"].endswith("/"):  # which marks a folder in a bucket
                yield self._entry(folder + name, info)

    def _entry(self, path: str, info: dict[str, Any]) -> Entry:
        size = info.get("size") or 0
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return Entry(path, size, fingerprint(path, size, version), _changed_ns(info), bool(version))

    @property
    def name(self) -> str:
        return unquote(without_secrets(self._url).rstrip("/").rpartition("/")[2])

    def locate(self, path: str) -> str:
        return f"{self._base.rstrip('/')}/{path}" if path else self._base

    def shown(self, path: str) -> str:
        return without_secrets(f"{self._url.rstrip('/')}/{path}" if path else self._url)

    def digest_now(self, path: str) -> str:
        return self._entry(path, self.attempt(lambda: self.system.info(self.locate(path)), path)).digest

    def open(self, path: str, streamed: bool) -> Any:
        return self.system.open(self.locate(path), "rb", block_size=0 if streamed else None, cache_type="none")

    def gives_ranges(self, path: str, size: int) -> bool:
        """A plain web server may send only whole files. The answer for one file stands for all."""
        if self._gives_ranges is None and self.is_http:
            with RemoteStream(self, path, size, [], {}) as stream:
                stream.seek(size - 1)
                stream.read(1)
                self._gives_ranges = not stream.is_streamed
        return self._gives_ranges is not False

    def attempt(self, request: Callable[[], T], path: str = "", verb: str = "read") -> T:
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS),
            stop=tenacity.stop_after_attempt(6) | tenacity.stop_after_delay(60),
            reraise=True,
        )
        try:
            return retrying(request)
        except RemoteError:
            raise
        except Exception as error:  # each driver has its own kinds
            if self._address and (why := refusal(error, self._address.repository)):
                raise RemoteError(f"{self._where}: cannot {verb} {self.shown(path)}: {why}") from None
            cause = error.__cause__ if self.is_http and error.__cause__ else error
            said = without_secrets(str(cause)).strip().partition("\n")[0][:300].rstrip(".")
            raise RemoteError(
                f"{self._where}: cannot {verb} {self.shown(path)} ({type(cause).__name__}: {said}). Check the URL, "
                "the network and your credentials, then run again. What was built before is untouched."
            ) from None

    def _may_pass(self, error: BaseException) -> bool:
        cause = error.__cause__ or error
        status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(status, int):
            return status in (408, 429) or status >= 500
        if isinstance(error, FileNotFoundError):
            return self.is_http and cause is not error  # that driver calls every failure a missing file
        return isinstance(error, Exception) and not isinstance(error, PermissionError | ValueError)


def _changed_ns(info: dict[str, Any]) -> int:
    moment = info.get("LastModified") or info.get("mtime") or 0
    text = info.get("Last-Modified")
    if text:
        moment = parsedate_to_datetime(text)
    return int(1e9 * (moment.timestamp() if isinstance(moment, datetime) else moment))


class RemoteStream(io.RawIOBase):
    """Its requests grow as reading goes on, so that a little costs little and a lot costs few requests."""

    def __init__(
        self, remote: Remote, path: str, size: int, faults: list[RemoteError], first_blocks: dict[int, bytes]
    ) -> None:
        """`first_blocks` has the first answer from each place, by its start. A cap comes back to those places."""
        self._first_blocks = first_blocks
        self._remote = remote
        self._path = path
        self._size = size
        self._faults = faults
        self._position = self._start = 0
        self._block = b""
        self._request = _SMALLEST_REQUEST
        self._handle: Any = None
        self.is_streamed = remote.is_http and not size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            if self._position >= self._size and not self.is_streamed:
                return 0
            follows = self._block and self._position == end
            self._request = min(2 * self._request, _LARGEST_REQUEST) if follows else _SMALLEST_REQUEST
            self._start, self._block = self._known_block() or self._new_block(max(self._request, len(buffer)))
        part = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _known_block(self) -> tuple[int, bytes] | None:
        blocks = self._first_blocks.items()
        return next(((start, block) for start, block in blocks if 0 <= self._position - start < len(block)), None)

    def _new_block(self, count: int) -> tuple[int, bytes]:
        try:
            block = self._remote.attempt(lambda: self._fetch(count), self._path)
        except RemoteError as fault:
            self._faults.append(fault)  # a decoder may turn it into an error of its own
            raise
        if count == _SMALLEST_REQUEST and len(self._first_blocks) < _MOST_FIRST_BLOCKS:
            self._first_blocks[self._position] = block
        return self._position, block

    def _fetch(self, count: int) -> bytes:
        handle = self._handle
        self._handle = None  # a failure leaves none behind
        if handle is None or (self.is_streamed and handle.tell() > self._position):
            handle = self._remote.open(self._path, self.is_streamed)
        try:
            while self.is_streamed and (gap := self._position - handle.tell()) and handle.read(min(gap, 1 << 20)):
                pass
            if not self.is_streamed:
                handle.seek(self._position)
            block: bytes = handle.read(count)
        except ValueError:
            if self.is_streamed or not self._remote.is_http:
                raise
            self.is_streamed = True  # the server gives no ranges
            return self._fetch(count)
        if not block and self._position < self._size:
            raise ConnectionError("the answer ended early")
        self._handle = handle
        return block

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._block = b""
        self._handle = None
        super().close()
