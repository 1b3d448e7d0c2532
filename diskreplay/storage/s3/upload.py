"""Puts or copies one object: in one request, or as a multipart upload if it is too large."""

import base64
import contextlib
import errno
import hashlib
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from diskreplay._runtime import parallel
from diskreplay.storage import names
from diskreplay.storage.s3.bucket import Bucket, TryAgain

# Larger objects are uploaded in parts. S3 takes 5 GB in one put, but a failure would repeat all of
# it. Every index file is far smaller than this.
_LARGEST_PUT = 256 << 20
# S3's limits for a multipart upload.
_SMALLEST_PART = 5 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8
_ID_METADATA_KEY = "diskreplay-put"

# Sends one part of a multipart upload. It takes the client, the arguments that name the part, and
# the part's byte range in the object. It returns the part's ETag, and its CRC32 if one is used.
_SendPart = Callable[[Any, dict[str, Any], slice], dict[str, str]]


class Upload:
    """Makes one object appear atomically. With `if_absent`, it never replaces an existing object.

    A put stores a random id in the object's metadata. If a reply is lost and the repeated request
    finds the key taken, that id tells whether the object is ours.
    """

    def __init__(self, bucket: Bucket, key: str, *, if_absent: bool = False) -> None:
        self._bucket = bucket
        self._object = {"Bucket": bucket.name, "Key": key}
        self._condition = {"IfNoneMatch": "*"} if if_absent else {}
        self._id = names.unique()
        self._object_with_id = self._object | {"Metadata": {_ID_METADATA_KEY: self._id}}

    def put(self, data: bytes) -> bool:
        """Upload `data`. Return False if `if_absent` was given and another object has the key."""
        if self._bucket.takes_md5:
            try:
                return self._put(data, md5=True)
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise
        # Directory buckets refuse an MD5. It is still tried first, as older servers refuse a CRC32.
        is_published = self._put(data, md5=False)
        self._bucket.takes_md5 = False
        return is_published

    def copy(self, source: Mapping[str, str]) -> None:
        """Copy the object that `source` names by its `Bucket` and `Key`, within the server."""
        request = self._bucket.request
        try:
            request(lambda s3: s3.copy_object(**self._object, CopySource=source))
            return
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise

        def send(s3: Any, part: dict[str, Any], byte_range: slice) -> dict[str, str]:
            part_range = f"bytes={byte_range.start}-{byte_range.stop - 1}"
            reply = s3.upload_part_copy(**part, CopySource=source, CopySourceRange=part_range)
            return {"ETag": reply["CopyPartResult"]["ETag"]}

        self._upload_in_parts(
            request(lambda s3: s3.head_object(**source))["ContentLength"], send, {}
        )

    def _put(self, data: bytes, *, md5: bool) -> bool:
        """Do the work of `put`, with an MD5 checksum or else a CRC32."""
        if len(data) <= _LARGEST_PUT:
            arguments = self._object_with_id | _checksum_argument(data, md5=md5) | self._condition
            try:
                return self._publish(lambda s3: s3.put_object(**arguments, Body=data))
            except OSError as error:  # A gateway's limit may be far below S3's.
                if error.errno != errno.EFBIG or len(data) <= _SMALLEST_PART:
                    raise

        def send(s3: Any, part: dict[str, Any], byte_range: slice) -> dict[str, str]:
            body = data[byte_range]
            checksum = _checksum_argument(body, md5=md5)
            reply = s3.upload_part(**part, **checksum, Body=body)
            return {"ETag": reply["ETag"], **({} if md5 else checksum)}

        return self._upload_in_parts(len(data), send, {} if md5 else {"ChecksumAlgorithm": "CRC32"})

    def _upload_in_parts(self, size: int, send: _SendPart, options: Mapping[str, str]) -> bool:
        """Upload `size` bytes in parts, and return what `put` does. A failure aborts the upload."""
        request = self._bucket.request
        started = request(lambda s3: s3.create_multipart_upload(**self._object_with_id, **options))
        upload = self._object | {"UploadId": started["UploadId"]}
        part_size = max(_SMALLEST_PART, math.ceil(size / _MOST_PARTS))

        def send_part_at(start: int) -> dict[str, Any]:
            part_number = {"PartNumber": start // part_size + 1}
            byte_range = slice(start, min(start + part_size, size))
            return part_number | request(lambda s3: send(s3, upload | part_number, byte_range))

        is_published = False
        try:
            parts = parallel.mapped(send_part_at, range(0, size, part_size), _PARTS_AT_ONCE)
            arguments = upload | self._condition | {"MultipartUpload": {"Parts": parts}}
            is_published = self._publish(lambda s3: s3.complete_multipart_upload(**arguments))
        finally:
            if not is_published:
                # Leftover parts only cost space, and the first failure is the one to report.
                with contextlib.suppress(OSError):
                    request(lambda s3: s3.abort_multipart_upload(**upload))
        return is_published

    def _publish(self, send: Callable[[Any], object]) -> bool:
        """Send the request that makes the object appear. Return False if the key is another's."""

        def attempt(s3: Any) -> bool:
            try:
                send(s3)
            except s3.exceptions.ClientError as error:
                is_upload_gone = error.response.get("Error", {}).get("Code") == "NoSuchUpload"
                is_key_taken = _http_status(error) == 412
                if not is_key_taken and not is_upload_gone:
                    raise
            else:
                return True
            # The key is taken, or the multipart upload has ended. The cause may be an earlier
            # attempt of this very upload, which succeeded but whose reply was lost.
            try:
                is_ours = self._id in s3.head_object(**self._object)["Metadata"].values()
                if is_ours or self._condition:
                    return is_ours
            except s3.exceptions.ClientError as error:
                if _http_status(error) != 404:
                    raise
            raise TryAgain(f"the server neither takes {self._object['Key']} nor has it")

        return self._bucket.request(attempt)


def _checksum_argument(data: bytes, *, md5: bool) -> dict[str, str]:
    """Return the argument with which the server checks that `data` arrived intact."""
    if md5:
        name, digest = "ContentMD5", hashlib.md5(data, usedforsecurity=False).digest()
    else:
        name, digest = "ChecksumCRC32", zlib.crc32(data).to_bytes(4, "big")
    return {name: base64.b64encode(digest).decode()}


def _http_status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
