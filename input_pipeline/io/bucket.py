"""Paths in Google Cloud Storage. `files.path` imports this late, because gcsfs loads slowly."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError
from upath.implementations.cloud import GCSPath
from upath.registry import register_implementation

from input_pipeline.errors import StorageError

os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it also raises what it logs that way
log = logging.getLogger(__name__)

ROUNDS = 6  # in each, gcsfs tries a request six times, with pauses that grow and add up to half a minute
# The total is for an upload that stalls, which the limit on silence does not cover.
TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=30, sock_read=30)


class Bucket(GCSFileSystem):
    """Repeats a request that is refused for now, hangs or is answered in part. What still fails is one clear error."""

    async def _call(self, method: str, path: str, *args: Any, **options: Any) -> Any:
        rounds_left = ROUNDS
        while True:
            rounds_left -= 1
            try:
                return await self._whole(method, path, *args, **options)
            except (FileNotFoundError, FileExistsError):
                raise
            except (HttpError, GoogleAuthError, aiohttp.ClientError, OSError) as error:
                # The cause comes first: gcsfs tries another way when a message starts with "Forbidden".
                cause = " ".join(str(error).split()) or type(error).__name__
                fault = f"{cause}: Cloud Storage did not serve {path.format(*args)}."
                passing = is_retriable(error) or isinstance(error, TimeoutError)
                if not (rounds_left and passing) or isinstance(error, GoogleAuthError):
                    advice = "Check the network, and your access (gcloud auth application-default login)."
                    raise StorageError(f"{fault} {advice}") from None
                if rounds_left == ROUNDS - 1:
                    log.warning("%s Still trying.", fault)

    async def _whole(self, method: str, path: str, *args: Any, **options: Any) -> Any:
        answer = await super()._call(method, path, *args, **options)
        if "alt=media" in path:
            headers, body = answer
            if len(body) < (due := _bytes_due((options.get("headers") or {}).get("Range", "bytes=0-"), headers)):
                raise aiohttp.ClientPayloadError(f"Only {len(body)} of {due} bytes came")
        return answer


def _bytes_due(asked: str, headers: Mapping[str, str]) -> int:
    """By the object's size, since a proxy that cuts a body short may give the Content-Length of what is left."""
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("x-goog-stored-content-length", "")
    if not size.isdecimal() or headers.get("x-goog-stored-content-encoding", "identity") != "identity":
        return 0
    first, _, last = asked.removeprefix("bytes=").partition("-")
    return len(range(int(size))[int(first) : int(last or size) + 1]) if first else min(int(last), int(size))


def file_system() -> Bucket:
    return Bucket(
        token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None,
        use_listings_cache=False,  # other hosts write too
        cache_type="readahead",
        requests_timeout=TIMEOUT,
    )


class BucketPath(GCSPath):
    __slots__ = ()

    @classmethod
    def _fs_factory(cls, *_: Any) -> Bucket:
        return file_system()

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A bucket has no folders, and gcsfs would create the bucket of a misspelt name."""

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self.fs.rm_file(self.path)
        except FileNotFoundError:
            if not missing_ok:
                raise


register_implementation("gs", BucketPath, clobber=True)  # how universal_pathlib is extended
