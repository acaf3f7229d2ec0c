"""A model repository on the Hugging Face Hub, at one commit."""

import contextlib
import functools
import json
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants

from jquant.checkpoint import limits, tensor_file
from jquant.checkpoint.names import WEIGHTS
from jquant.checkpoint.source import Source
from jquant.formats.messages import printable

Result = TypeVar("Result")

_TEMPORARY_STATUSES = (429, 500, 502, 503, 504)
_RETRIES = 3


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
        with self._plain_errors():
            self._list()
        self.names = self._sizes.keys()

    def _list(self) -> None:
        from huggingface_hub import errors

        api, timeout = huggingface_hub.HfApi(), constants.HF_HUB_ETAG_TIMEOUT
        snapshot, downloaded = self._list_cached()
        # With weights already here, a Hub that stays down is not worth waiting for.
        retries = 0 if any(name.endswith(WEIGHTS) for name in downloaded) else _RETRIES
        try:
            info = _retried(
                lambda: api.model_info(
                    self._id, revision=self._revision, files_metadata=True, timeout=timeout
                ),
                retries,
            )
        except errors.RevisionNotFoundError:
            raise
        except Exception:
            if snapshot is None:
                raise
            self._snapshot, self._commit = snapshot, snapshot.name
            self._sizes = dict.fromkeys(downloaded)
            self.label += " (offline: only what was downloaded before)"
        else:
            self._commit = str(info.sha)
            self._sizes = {file.rfilename: file.size for file in info.siblings or ()}

    def _list_cached(self) -> tuple[pathlib.Path | None, list[str]]:
        """The revision's folder in the download cache, and the files in it."""
        try:
            found = huggingface_hub.snapshot_download(
                self._id, revision=self._revision, local_files_only=True, ignore_patterns="*"
            )
        except OSError:
            return None, []
        snapshot = pathlib.Path(str(found))
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        return snapshot, [path.relative_to(snapshot).as_posix() for path in paths]

    def describe(self, name: str) -> str:
        return f"{self._id}/{printable(name)}"

    def fetch(self, name: str) -> pathlib.Path:
        if self._snapshot is not None:
            return self._snapshot / name
        download = functools.partial(huggingface_hub.hf_hub_download, self._id, name)
        with self._plain_errors():
            if not self._revision_recorded:
                # Only a download by the branch's name records its commit, for use offline.
                _retried(lambda: download(revision=self._revision))
                self._revision_recorded = True
            path = _retried(lambda: download(revision=self._commit))
        return pathlib.Path(str(path))

    def local(self, name: str) -> pathlib.Path | None:
        path = huggingface_hub.try_to_load_from_cache(self._id, name, revision=self._commit)
        return pathlib.Path(path) if isinstance(path, str) else None

    def version(self, names: Sequence[str]) -> Any:
        return self._commit

    def read(self, name: str, limit: int) -> bytes:
        limits.check_size(self.describe(name), self._sizes[name] or 0, limit)
        return super().read(name, limit)

    def peek(self, name: str, stack: contextlib.ExitStack) -> tensor_file.Header:
        if self.local(name):
            return self.header(name, stack)
        with self._plain_errors():
            api = huggingface_hub.HfApi()
            header = _retried(
                lambda: api.parse_safetensors_file_metadata(self._id, name, revision=self._commit)
            )
        entries: dict[str, Any] = {"__metadata__": header.metadata} if header.metadata else {}
        for key, t in header.tensors.items():
            entries[key] = {"dtype": t.dtype, "shape": t.shape, "data_offsets": t.data_offsets}
        # Compact JSON is as long as the stored header, but for padding, so truncation shows too.
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False)
        file = tensor_file.File(self.describe(name), self._sizes[name] or 2**63)
        return tensor_file.parse_header(text.encode(errors="surrogatepass"), file)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Turns what huggingface_hub and its HTTP client raise into one plain OSError."""
        from huggingface_hub import errors  # It imports the HTTP client, which takes 0.1 s.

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
            reason = printable(" ".join(str(error).split())) or type(error).__name__
            raise OSError(
                f"{self.label!r} is not a path here, and could not be read from the Hub: {reason}"
            ) from error


def _retried(call: Callable[[], Result], retries: int = _RETRIES) -> Result:
    """Makes a call of huggingface_hub's, which by itself retries only some of its requests.

    After a temporary error the request is sent again at once, and then up to `retries` more times
    with huggingface_hub's waits. Once it succeeds, the call is made again.
    """
    from huggingface_hub import errors, utils

    try:
        return call()
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is None or response.status_code not in _TEMPORARY_STATUSES:
            raise
        request = response.request
    with utils.http_stream_backoff(
        request.method,
        str(request.url),
        headers=request.headers,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        max_retries=retries,
        retry_on_status_codes=_TEMPORARY_STATUSES,
    ):
        pass  # The body may be gigabytes of weights, and is not read here.
    return call()
