"""A stand-in for the Hugging Face Hub on a loopback port."""

import collections
import contextlib
import hashlib
import http.server
import json
import re
import socket
import threading
import urllib.parse

from huggingface_hub import close_session, constants

from tests.support.checkpoints import snapshot


class Hub(http.server.ThreadingHTTPServer):
    """Serves what `publish` was given, and records the files that were downloaded whole."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.tokens, self.gated = {}, {}, {}, set()
        self.downloads, self.requests, self.is_down = [], 0, False
        # Each distinct request fails with this status the first `fail_times` times.
        self.fail_with, self.fail_times, self.failed = None, 0, collections.Counter()

    def publish(self, repo, folder, branch="main", token=None, gated=False):
        files = snapshot(folder)
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, commit], self.branches[repo, branch] = files, commit
        self.tokens[repo] = token
        if gated:
            self.gated.add(repo)
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests += 1
        if hub.failed[self.command, path] < hub.fail_times:
            hub.failed[self.command, path] += 1
            return self._reply(hub.fail_with)
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)()", path)
        match = match or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if hub.is_down or match is None:
            return self._reply(503 if hub.is_down else 404)
        repo, revision, name = map(urllib.parse.unquote, match.groups())
        token = hub.tokens.get(repo)
        allowed = token is None or self.headers["Authorization"] == f"Bearer {token}"
        if repo not in hub.tokens or (not allowed and repo not in hub.gated):
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if name and not allowed:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        commit = hub.branches.get((repo, revision), revision)
        if (files := hub.commits.get((repo, commit))) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not name:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self._reply(200, body=json.dumps(info).encode())
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send_file(name, files[name], commit)

    do_HEAD = do_GET

    def _send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._reply(206, headers, data[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._reply(200, headers, data)

    def _reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # The client may want only the status.
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(monkeypatch, home):
    """Starts a `Hub`, and points huggingface_hub at it and at an empty cache, with no token."""
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
            monkeypatch.delenv(name, raising=False)
        resolve = socket.getaddrinfo

        def resolve_only_the_mock(host, port, *args, **kwargs):
            assert (host, port) == hub.server_address, f"a request went to {host}:{port}"
            return resolve(host, port, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_mock)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            close_session()
