"""A model repository on the Hugging Face Hub, at one commit."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils

from jquant.checkpoint import limits
from jquant.checkpoint.source import Source
from jquant.checkpoint.tensor_file import Bytes


class Repository(Source):
    """Files are downloaded one by one, as they are asked for, into huggingface_hub's cache.

    When the Hub cannot be asked, the files are those of the revision that are already there.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._id, self._revision = repo_id, revision or constants.DEFAULT_REVISION
        self.label = repo_id if revision is None else f"{repo_id}@{revision}"
        self.identity = f"{repo_id}@{self._revision}"
        self._snapshot: pathlib.Path | None = None
        self._revision_recorded = False
        self._sizes: dict[str, int | None]
        with self._explained():
            try:
                self._list_remote()
            except (errors.RevisionNotFoundError, errors.HFValidationError):
                raise
            except Exception:
                if not self._list_cached():
                    raise
        self.names = self._sizes.keys()

    def _list_remote(self) -> None:
        info = huggingface_hub.HfApi().model_info(
            self._id,
            revision=self._revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        self._commit = str(info.sha)
        self._sizes = {file.rfilename: file.size for file in info.siblings or ()}

    def _list_cached(self) -> bool:
        try:
            snapshot = huggingface_hub.snapshot_download(
                self._id, revision=self._revision, local_files_only=True, ignore_patterns="*"
            )
        except OSError:
            return False
        self._snapshot = pathlib.Path(str(snapshot))
        self._commit = self._snapshot.name
        self.label += " (offline: only what was downloaded before)"
        paths = (path for path in self._snapshot.rglob("*") if path.is_file())
        self._sizes = {path.relative_to(self._snapshot).as_posix(): None for path in paths}
        return True

    def describe(self, name: str) -> str:
        return f"{self._id}/{name}"

    def fetch(self, name: str) -> pathlib.Path:
        if self._snapshot is not None:
            return self._snapshot / name
        with self._explained():
            if not self._revision_recorded:
                # Only a download by the branch's name records its commit, for use offline.
                huggingface_hub.hf_hub_download(self._id, name, revision=self._revision)
                self._revision_recorded = True
            path = huggingface_hub.hf_hub_download(self._id, name, revision=self._commit)
        return pathlib.Path(str(path))

    def version(self, names: Sequence[str]) -> Any:
        return self._commit

    def read(self, name: str, limit: int) -> bytes:
        limits.check_size(self.describe(name), self._sizes[name] or 0, limit)
        return super().read(name, limit)

    def open(self, names: Sequence[str], headers_only: bool) -> list[Bytes]:
        if not headers_only or all(self._is_downloaded(name) for name in names):
            return super().open(names, headers_only)
        return [self._open_remote(name) for name in names]

    def _open_remote(self, name: str) -> Bytes:
        url = huggingface_hub.hf_hub_url(self._id, name, revision=self._commit)
        with self._explained():
            size = self._sizes[name] or huggingface_hub.get_hf_file_metadata(url).size
        return _RemoteBytes(self.describe(name), size or 0, url, self._explained)

    def _is_downloaded(self, name: str) -> bool:
        path = huggingface_hub.try_to_load_from_cache(self._id, name, revision=self._commit)
        return isinstance(path, str)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns what huggingface_hub and its HTTP client raise into one plain OSError."""
        try:
            yield
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self._id!r} is gated: accept its terms on the Hub, then run `hf auth login` or "
                "set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self._id!r} is neither a path here nor a model on the Hub. If it is private, "
                "run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self._id!r} has no revision {self._revision!r} on the Hub."
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise FileNotFoundError(
                f"{self.label!r} is neither a path here nor in the Hub's download cache, and "
                "offline mode is on: unset HF_HUB_OFFLINE to download it."
            ) from error
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise OSError(
                f"{self.label!r} is not a path here, and could not be read from the Hub: {reason}"
            ) from error


@dataclasses.dataclass
class _RemoteBytes:
    """A file on the Hub, read by HTTP range requests."""

    label: str
    size: int
    url: str
    explained: Callable[[], contextlib.AbstractContextManager[None]]

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        data = bytearray()
        with (
            self.explained(),
            utils.get_session().stream(
                "GET",
                self.url,
                headers=utils.build_hf_headers() | wanted,
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            start = 0 if response.status_code == 206 else offset  # A server may ignore the range.
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= start + len(buffer):
                    break
        data = data[start : start + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        pass
