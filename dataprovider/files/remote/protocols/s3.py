"""S3, whose answers tell the version that they are of. s3fs's `cat_file` does not pass that on."""

import asyncio
from typing import Any

from dataprovider.files.remote import failures
from dataprovider.files.remote.protocols import answers
from dataprovider.files.remote.protocols.file_systems import AsyncFileSystem
from dataprovider.files.remote.versions import Version


class S3(AsyncFileSystem):
    def __init__(self, system: Any) -> None:
        super().__init__(system)
        system.retries = 1  # it would retry unseen

    async def look(self, path: str, patience: float) -> Version:
        try:
            version = await super().look(path, patience)
        except OSError as error:
            if failures.status_of(error) == 400:
                # An answer to HEAD has no body, and only that tells of an expired token.
                await self.read(path, range(1), patience)
            raise
        return version._replace(tag=version.tag.removeprefix("W/"))

    async def read_start(self, path: str, count: int, patience: float) -> tuple[bytes, Version]:
        return await self.read(path, range(count), patience)

    async def read(self, path: str, wanted: range, patience: float) -> tuple[bytes, Version]:
        bucket, key, version_id = self._system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={wanted.start}-{wanted.stop - 1}"}
        request.update(self._system.req_kw)
        if version_id:
            request["VersionId"] = version_id
        answer = await asyncio.wait_for(self._system._call_s3("get_object", **request), patience)
        try:
            headers = answer["ResponseMetadata"]["HTTPHeaders"]
            span = answers.span_of(answer["ResponseMetadata"]["HTTPStatusCode"], headers, wanted)
            if span.sent.start != wanted.start or span.sent.stop > wanted.stop:
                raise failures.IgnoresRange
            pieces = []
            while piece := await asyncio.wait_for(answer["Body"].read(len(wanted)), patience):
                pieces.append(piece)
            return b"".join(pieces), answers.version_of(headers, span.object_size)
        finally:
            answer["Body"].close()
