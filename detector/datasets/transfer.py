"""Fetching one file over HTTP. It takes its name only once it is whole, and an interrupted one resumes."""

import errno
import hashlib
import os
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from loguru import logger

from detector import __version__
from detector.datasets.catalogue import Remote
from detector.errors import DataError, RunError, SettingError
from detector.files import PARTIAL_SUFFIX
from detector.progress import progress

MIRROR_VARIABLE = "DETECTOR_MIRROR"
TIMEOUT_SECONDS = 30.0

_CHUNK_BYTES = 2**20


def fetch(remote: Remote, folder: Path) -> Path:
    """The file in `folder`, downloaded unless it is there. Of several processes, one does the work."""
    path = folder / remote.name
    if not path.exists():
        url = _address(remote)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{remote.name}.lock"):
            if not path.exists():
                _Transfer(url, path, remote.md5).run()
                return path
    if not _has_checksum(path, remote.md5):
        raise DataError(f"{path}: its MD5 checksum is not {remote.md5}. Delete it to download it again.")
    return path


class _Transfer:
    def __init__(self, url: str, path: Path, md5: str | None) -> None:
        self._url, self._path, self._md5 = url, path, md5
        self._partial = path.with_name(path.name + PARTIAL_SUFFIX)
        # The server's tag for what `_partial` is a part of, lest two versions of a file be spliced.
        self._version = path.with_name(f".{path.name}.version")

    def run(self) -> None:
        logger.info(f"Downloading {self._url} to {self._path}")
        self._receive_all()
        self._version.unlink(missing_ok=True)
        if not _has_checksum(self._partial, self._md5):
            self._partial.unlink()
            raise self._failure(f"what arrived does not have the MD5 checksum {self._md5}")
        self._partial.replace(self._path)

    def _receive_all(self) -> None:
        """Try again for as long as each try gets further than all before it."""
        furthest = 0
        while True:
            try:
                return self._receive()
            except (OSError, HTTPException) as error:
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise RunError(
                        f"{self._path.parent}: the disk is full. Make room, then resume."
                    ) from None
                if isinstance(error, HTTPError) and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    if error.headers["Content-Range"] == f"bytes */{self._received()}":
                        return None
                    if self._received():
                        self._partial.unlink()
                        continue
                if self._received() <= furthest:
                    raise self._failure(error) from None
                furthest = self._received()

    def _receive(self) -> None:
        with urlopen(self._request(), timeout=TIMEOUT_SECONDS) as response:
            if response.headers.get_content_type() == "text/html":
                raise HTTPException("a web page came instead, perhaps a proxy's or a login")
            start = self._start_of(response)
            total = None if response.length is None else start + response.length
            with self._partial.open("ab") as file, progress(self._path.name, total, start) as advance:
                while chunk := response.read1(_CHUNK_BYTES):
                    advance(file.write(chunk))
                file.flush()
                os.fsync(file.fileno())
        if total is not None and self._received() != total:
            raise HTTPException(f"the connection ended after {self._received():,} of {total:,} bytes")

    def _request(self) -> Request:
        headers = {"User-Agent": f"detector/{__version__}"}
        version = self._version.read_text("latin-1") if self._version.exists() else ""
        if self._received() and (version or self._md5):
            headers["Range"] = f"bytes={self._received()}-"
            if not self._md5:  # With a checksum, even another server's bytes can be trusted to fit.
                headers["If-Range"] = version
        return Request(self._url, headers=headers)

    def _start_of(self, response: HTTPResponse) -> int:
        """Where in the file the response begins. A server is free to send all of it again."""
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            if response.headers.get("Content-Range", "").startswith(f"bytes {self._received()}-"):
                return self._received()
            self._partial.unlink(missing_ok=True)
            raise HTTPException("the server sent the wrong part of the file")
        self._partial.unlink(missing_ok=True)
        self._version.write_text(
            response.headers["ETag"] or response.headers["Last-Modified"] or "", "latin-1"
        )
        return 0

    def _received(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _failure(self, cause: object) -> RunError:
        return RunError(
            f"Could not download {self._url}: {cause}.\nRun the command again to resume, "
            f"or get the file another way and put it at {self._path.absolute()}"
        )


def _address(remote: Remote) -> str:
    mirror = os.environ.get(MIRROR_VARIABLE)
    if mirror and not mirror.startswith(("http://", "https://")):
        raise SettingError(f"{MIRROR_VARIABLE} must start with http:// or https://, but it is {mirror!r}.")
    return f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url


def _has_checksum(path: Path, md5: str | None) -> bool:
    if md5 is None:
        return True
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file, progress(f"Checking {path.name}", path.stat().st_size) as advance:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest() == md5
