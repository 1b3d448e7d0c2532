"""Putting or copying one object: in one request, or in parts where the server would refuse that."""

import base64
import contextlib
import errno
import hashlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from diskreplay._runtime import parallel
from diskreplay.storage import names
from diskreplay.storage.s3.bucket import Bucket, TryAgain

# S3 takes 5 GB, but a failure would repeat all of it. Every index file is far smaller.
_LARGEST_PUT = 256 << 20
# Both are S3's limits.
_SMALLEST_PART, _MOST_PARTS = 5 << 20, 10_000
_PARTS_AT_ONCE = 8
_ID_METADATA_KEY = "diskreplay-put"

# Takes the client, the arguments that name the part, and its bytes. Gives its ETag and checksum.
_SendPart = Callable[[Any, dict[str, Any], slice], dict[str, str]]


class Upload:
    """Makes one object appear whole. With `if_absent`, it never replaces one.

    The object is marked with a random id, which tells after a lost reply whether it is this one.
    """

    def __init__(self, bucket: Bucket, key: str, *, if_absent: bool = False) -> None:
        self._bucket = bucket
        self._object = {"Bucket": bucket.name, "Key": key}
        self._condition = {"IfNoneMatch": "*"} if if_absent else {}
        self._id = names.unique()
        self._marked_object = self._object | {"Metadata": {_ID_METADATA_KEY: self._id}}

    def put(self, data: bytes) -> bool:
        """Upload `data`. False if `if_absent` was given and another object has the key."""
        if self._bucket.takes_md5:
            try:
                return self._put(data, md5=True)
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise
        # Directory buckets refuse an MD5, and older servers a CRC32.
        is_done = self._put(data, md5=False)
        self._bucket.takes_md5 = False
        return is_done

    def copy(self, source: Mapping[str, str]) -> None:
        """Copy within the server."""
        request = self._bucket.request
        try:
            request(lambda s3: s3.copy_object(**self._object, CopySource=source))
            return
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise

        def send(s3: Any, part: dict[str, Any], span: slice) -> dict[str, str]:
            part_range = f"bytes={span.start}-{span.stop - 1}"
            reply = s3.upload_part_copy(**part, CopySource=source, CopySourceRange=part_range)
            return {"ETag": reply["CopyPartResult"]["ETag"]}

        self._in_parts(request(lambda s3: s3.head_object(**source))["ContentLength"], send, {})

    def _put(self, data: bytes, *, md5: bool) -> bool:
        if len(data) <= _LARGEST_PUT:
            arguments = self._marked_object | _checksum(data, md5=md5) | self._condition
            try:
                return self._publish(lambda s3: s3.put_object(**arguments, Body=data))
            except OSError as error:  # A gateway's limit may be far below S3's.
                if error.errno != errno.EFBIG or len(data) <= _SMALLEST_PART:
                    raise

        def send(s3: Any, part: dict[str, Any], span: slice) -> dict[str, str]:
            checksum = _checksum(body := data[span], md5=md5)
            reply = s3.upload_part(**part, **checksum, Body=body)
            return {"ETag": reply["ETag"], **({} if md5 else checksum)}

        return self._in_parts(len(data), send, {} if md5 else {"ChecksumAlgorithm": "CRC32"})

    def _in_parts(self, size: int, send: _SendPart, options: Mapping[str, str]) -> bool:
        request = self._bucket.request
        begun = request(lambda s3: s3.create_multipart_upload(**self._marked_object, **options))
        upload = self._object | {"UploadId": begun["UploadId"]}
        part_size = max(_SMALLEST_PART, -(-size // _MOST_PARTS))

        def send_from(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // part_size + 1}
            span = slice(start, min(start + part_size, size))
            return number | request(lambda s3: send(s3, upload | number, span))

        is_done = False
        try:
            parts = parallel.mapped(send_from, range(0, size, part_size), _PARTS_AT_ONCE)
            arguments = upload | self._condition | {"MultipartUpload": {"Parts": parts}}
            is_done = self._publish(lambda s3: s3.complete_multipart_upload(**arguments))
        finally:
            if not is_done:
                # Parts that stay only cost space, and the first failure is the one to report.
                with contextlib.suppress(OSError):
                    request(lambda s3: s3.abort_multipart_upload(**upload))
        return is_done

    def _publish(self, send: Callable[[Any], object]) -> bool:
        def attempt(s3: Any) -> bool:
            try:
                send(s3)
            except s3.exceptions.ClientError as error:
                is_gone = error.response.get("Error", {}).get("Code") == "NoSuchUpload"
                if _status(error) != 412 and not is_gone:
                    raise
            else:
                return True
            # What is there may be this very upload, whose first reply was lost.
            try:
                is_ours = self._id in s3.head_object(**self._object)["Metadata"].values()
                if is_ours or self._condition:
                    return is_ours
            except s3.exceptions.ClientError as error:
                if _status(error) != 404:
                    raise
            raise TryAgain(f"the server neither takes {self._object['Key']} nor has it")

        return self._bucket.request(attempt)


def _checksum(data: bytes, *, md5: bool) -> dict[str, str]:
    if md5:
        name, digest = "ContentMD5", hashlib.md5(data, usedforsecurity=False).digest()
    else:
        name, digest = "ChecksumCRC32", zlib.crc32(data).to_bytes(4, "big")
    return {name: base64.b64encode(digest).decode()}


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
