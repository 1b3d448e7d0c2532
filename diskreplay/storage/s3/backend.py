"""The backend for a prefix in an S3 bucket."""

import contextlib
import email.utils
import errno
import posixpath
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from diskreplay.errors import StorageError, UsageError
from diskreplay.storage import names
from diskreplay.storage.readable_backend import Bytes, FileInfo, RangeReader
from diskreplay.storage.remote.cached_reading import with_disk_cache
from diskreplay.storage.remote.joined_reading import JoiningRangeReader
from diskreplay.storage.s3.bucket import CONNECTIONS, Bucket
from diskreplay.storage.s3.options import S3Options
from diskreplay.storage.s3.reading import fetch_range, read_body
from diskreplay.storage.s3.upload import Upload

SCHEME = "s3://"

_BUCKET_NAME = re.compile(r"[A-Za-z0-9._-]{3,255}")
# Garbage collection may delete a probe object between its two puts, so one probe proves nothing.
_PROBES = 3


class S3Backend:
    """The `Backend` for the objects under one prefix.

    `create` is a conditional put (If-None-Match), which fails if the key exists.
    """

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.location = f"{SCHEME}{bucket.name}/{prefix}".removesuffix("/")

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any]) -> "S3Backend":
        """Return the backend for a user's URL and `storage_options`, without making a request."""
        bucket, _, prefix = url.removeprefix(SCHEME).partition("/")
        parts = prefix.rstrip("/").split("/") if prefix.strip("/") else []
        # The message does not repeat the URL, because the user may have put a secret key into it.
        if not _BUCKET_NAME.fullmatch(bucket) or {"", ".", ".."} & set(parts) or "?" in prefix:
            raise UsageError(
                'An S3 URL is s3://bucket/prefix, without "?" or empty, "." or ".." parts. Keys '
                "and the endpoint go into the AWS settings, or into storage_options."
            )
        return cls(Bucket(bucket, S3Options.checked(options)), "/".join(parts))

    def list(self, folder: str) -> list[str]:
        key_prefix = self._key(f"{folder}/") if folder else self._prefix
        entries = {
            (entry.get("Key") or entry["Prefix"])[len(key_prefix) :].removesuffix("/")
            for page in self._listing_pages(Prefix=key_prefix, Delimiter="/")
            for entry in (*page.get("Contents", ()), *page.get("CommonPrefixes", ()))
        }
        return sorted(entries - {""})

    def find(self, folder: str) -> dict[str, FileInfo]:
        return {
            entry["Key"].removeprefix(self._prefix): FileInfo(
                entry["Size"], max(_server_time(page) - entry["LastModified"].timestamp(), 0)
            )
            for page in self._listing_pages(Prefix=self._key(f"{folder}/" if folder else ""))
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")
        }

    def read(self, name: str, most: int) -> bytes:
        return self._bucket.request(
            lambda s3: read_body(s3.get_object(**self._object_arguments(name)), most)
        )

    def under(self, folder: str) -> "S3Backend":
        return S3Backend(self._bucket, self._key(folder))

    def check_writable(self) -> None:
        self._check_conditional_puts(names.INDEX if self.list(names.INDEX) else "")

    def range_reader(self, *, repeated: bool = False) -> RangeReader:
        remote = JoiningRangeReader(partial(fetch_range, self._bucket, self._prefix), CONNECTIONS)
        if not repeated:
            return remote
        options = self._bucket.options
        return with_disk_cache(remote, self.location, options.cache_dir, options.cache_size)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        self._check_conditional_puts(posixpath.dirname(name))
        self._put(name, b"".join(pieces))

    def create(self, name: str, pieces: Iterable[Bytes]) -> bool:
        self._check_conditional_puts(posixpath.dirname(name))
        return self._put(name, b"".join(pieces), if_absent=True)

    def create_folder(self, folder: str, marker: str) -> None:
        if not self.list(folder):
            self._put(f"{folder}/{marker}", b"")

    def touch(self, name: str, data: bytes = b"") -> None:
        self._put(name, data)

    def copy(self, old: str, new: str) -> None:
        Upload(self._bucket, self._key(new)).copy(self._object_arguments(old))

    def move(self, old: str, new: str) -> None:
        self.copy(old, new)
        self.delete(old)

    def sync(self, folder: str) -> None:
        """Do nothing: an object is durable as soon as it is visible."""

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # Some servers report a missing key.
            self._bucket.request(lambda s3: s3.delete_object(**self._object_arguments(name)))

    def free_bytes(self) -> None:
        return None

    def _put(self, name: str, data: bytes, *, if_absent: bool = False) -> bool:
        return Upload(self._bucket, self._key(name), if_absent=if_absent).put(data)

    def _check_conditional_puts(self, folder: str) -> None:
        """Raise unless the server honours conditional puts. A success is remembered.

        The test puts a temporary object into `folder` twice, and the second put must be refused.
        """
        if self._bucket.has_conditional_puts:
            return
        for _ in range(_PROBES):
            probe = posixpath.join(folder, names.TEMPORARY + names.unique())
            try:
                self._put(probe, b"first", if_absent=True)
                self._bucket.has_conditional_puts = not self._put(probe, b"second", if_absent=True)
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise
                # If a plain put is refused too, raise that error: the condition is not to blame.
                self._put(probe, b"")
            self.delete(probe)
            if self._bucket.has_conditional_puts:
                return
        raise StorageError(
            f"The server of {self.location} ignores or rejects conditional puts (If-None-Match), "
            'without which writers would lose commits. Open the store with mode "r", or use '
            "another server."
        )

    def _listing_pages(self, **query: str) -> Iterator[dict[str, Any]]:
        """Yield each reply of a listing, which the server may split over several requests."""
        while True:
            page = self._bucket.request(
                lambda s3: s3.list_objects_v2(Bucket=self._bucket.name, **query)
            )
            yield page
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _key(self, name: str) -> str:
        return self._prefix + name

    def _object_arguments(self, name: str) -> dict[str, Any]:
        """Return the arguments by which botocore's calls name this file."""
        return {"Bucket": self._bucket.name, "Key": self._key(name)}


def _server_time(reply: Mapping[str, Any]) -> float:
    """Return the server's time of a reply, or the local time if the reply has no date."""
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    return email.utils.parsedate_to_datetime(date).timestamp() if date else time.time()
