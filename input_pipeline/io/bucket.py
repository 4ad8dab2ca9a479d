"""Paths in Google Cloud Storage. `files.path` imports this late, because gcsfs loads slowly."""

import logging
import os
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import GoogleAuthError
from upath.implementations.cloud import GCSPath
from upath.registry import register_implementation

from input_pipeline.errors import StorageError

os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it also raises what it logs that way


class Bucket(GCSFileSystem):
    """gcsfs tries each request six times, with growing pauses. What still fails becomes one clear error."""

    async def _call(self, method: str, path: str, *args: Any, **options: Any) -> Any:
        try:
            return await super()._call(method, path, *args, **options)
        except (FileNotFoundError, FileExistsError):
            raise
        except (HttpError, GoogleAuthError, aiohttp.ClientError, OSError) as error:
            # The cause comes first: gcsfs tries another way when a message starts with "Forbidden".
            raise StorageError(
                f"{' '.join(str(error).split()) or type(error).__name__}: Cloud Storage did not serve "
                f"{path.format(*args)}. Check the network, and your access (gcloud auth application-default login)."
            ) from None


class BucketPath(GCSPath):
    __slots__ = ()

    @classmethod
    def _fs_factory(cls, *_: Any) -> Bucket:
        return Bucket(
            token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None,
            use_listings_cache=False,  # other hosts write too
            cache_type="readahead",
        )

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A bucket has no folders, and gcsfs would create the bucket of a misspelt name."""

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self.fs.rm_file(self.path)
        except FileNotFoundError:
            if not missing_ok:
                raise


register_implementation("gs", BucketPath, clobber=True)  # how universal_pathlib is extended
