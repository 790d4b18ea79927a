"""A Hugging Face Hub and its CDN on two loopback ports, with a log of requests and faults on demand."""

import hashlib
import json
import math
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

DEADLINE_SECONDS = 60
REPO = r"(?P<repo>[^/]+/[^/]+)"
# A revision is one segment of the path, so the slashes of refs/pr/1 must be percent-encoded.
ROUTES = {
    "content": rf"/api/resolve-cache/models/{REPO}/(?P<revision>[^/]+)/(?P<file>.+)",
    "tree": rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)",
    "info": rf"/api/models/{REPO}(?:/revision/(?P<revision>[^/]+))?",
    "resolve": rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}
CDN_ROUTES = {"cdn": rf"/{REPO}/(?P<revision>[^/]+)/(?P<file>.+)"}
# Clients must hand a signed query back unchanged.
SIGNATURE = "Expires=1&Signature=a%2Bb~c"


def is_lfs(file: str) -> bool:
    return file.endswith((".safetensors", ".gguf", ".bin"))


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def etag(file: str, content: bytes) -> str:
    """The name of a file's blob in the cache."""
    return hashlib.sha256(content).hexdigest() if is_lfs(file) else git_hash(content)


def tree_entry(file: str, content: bytes) -> dict[str, object]:
    entry = {"type": "file", "path": file, "size": len(content), "oid": git_hash(content)}
    if not is_lfs(file):
        return entry
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag(file, content)}\nsize {len(content)}\n"
    lfs = {"oid": etag(file, content), "size": len(content), "pointerSize": len(pointer)}
    return entry | {"oid": git_hash(pointer.encode()), "lfs": lfs}


@dataclass
class Repo:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    # Branches, tags and pull requests, which the protocol treats alike.
    refs: dict[str, str] = field(default_factory=dict)
    # A repository with a token is private. If it is gated too, anyone may list its files.
    token: str | None = None
    gated: bool = False

    def push(self, changes: dict[str, bytes | None], ref: str = "main") -> str:
        """Returns the new commit. `None` deletes a file, and a new ref starts from main."""
        files = self.commits.get(self.refs.get(ref) or self.refs.get("main"), {}) | changes
        commit = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[commit] = {file: content for file, content in files.items() if content is not None}
        self.refs[ref] = commit
        return commit


@dataclass
class Request:
    method: str
    target: str
    headers: HTTPMessage
    route: str | None = None
    repo: str | None = None
    revision: str | None = None
    file: str | None = None
    # Whether the answer was to hold the file's bytes, before any fault.
    is_download: bool = False


@dataclass
class Answer:
    # Without a status, nothing is sent.
    status: int | None
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    # The connection ends after this many bytes of the body, though Content-Length promised all.
    cut_at: int | None = None
    # An unfinished answer keeps its connection open until the mock is released.
    stalls: bool = False


Fault = Callable[[Answer], Answer]
Condition = Callable[[Request], bool]


def hang_up(_: Answer) -> Answer:
    return Answer(None)


def silence(_: Answer) -> Answer:
    return Answer(None, stalls=True)


def cut(answer: Answer) -> Answer:
    return replace(answer, cut_at=len(answer.body) // 2)


def stall(answer: Answer) -> Answer:
    return replace(cut(answer), stalls=True)


def shorten(answer: Answer) -> Answer:
    """Content-Length agrees with the short body, so HTTP itself shows no error."""
    return replace(answer, body=answer.body[: len(answer.body) // 2])


def flip_a_bit(answer: Answer) -> Answer:
    return replace(answer, body=answer.body[:-1] + bytes([answer.body[-1] ^ 1]))


def error_page(status: int, headers: dict[str, str] | None = None) -> Fault:
    return lambda _: Answer(status, {"Content-Type": "text/html"} | (headers or {}), b"<html>Try again later</html>")


def download_of(file: str) -> Condition:
    return lambda request: request.is_download and request.file == file


def as_json(value: object) -> Answer:
    return Answer(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def refuse(status: int, code: str, headers: dict[str, str] | None = None) -> Answer:
    answer = as_json({"error": code})
    return Answer(status, answer.headers | {"X-Error-Code": code} | (headers or {}), answer.body)


@dataclass
class Injection:
    fault: Fault
    when: Condition
    times: float


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = DEADLINE_SECONDS
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Tests kill clients in the middle of answers.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        hub = self.server.hub
        answer = hub.answer(Request(self.command, self.path, self.headers), self.server.routes)
        if answer.status:
            self.send_response(answer.status)
            length = {} if answer.status == 304 else {"Content-Length": str(len(answer.body))}
            for name, value in (length | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(answer.body[: answer.cut_at])
        if answer.stalls:
            hub.released.wait(DEADLINE_SECONDS)
        if not answer.status or answer.cut_at is not None:
            self.close_connection = True

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


class Hub:
    def __init__(self) -> None:
        self.repos: dict[str, Repo] = {}
        # Old names of repositories, and their new ones.
        self.renamed: dict[str, str] = {}
        self.log: list[Request] = []
        # A mirror serves only /resolve, and answers all else with this status.
        self.mirror_status: int | None = None
        self.honours_ranges = True
        self.released = threading.Event()
        self._injections: list[Injection] = []
        self._lock = threading.Lock()
        self._listeners: list[ThreadingHTTPServer] = []
        self.url, self.cdn_url = self._listen(ROUTES), self._listen(CDN_ROUTES)

    def _listen(self, routes: dict[str, str]) -> str:
        listener = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        listener.hub, listener.routes = self, routes
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        self._listeners.append(listener)
        return f"http://127.0.0.1:{listener.server_port}"

    def close(self) -> None:
        self.released.set()
        for listener in self._listeners:
            listener.shutdown()
            listener.server_close()

    def inject(self, fault: Fault, when: Condition = lambda _: True, times: float = math.inf) -> None:
        """A request meets only the first fault that applies to it."""
        self._injections.append(Injection(fault, when, times))

    def reset(self) -> None:
        """Drops the faults and the log."""
        with self._lock:
            self._injections.clear()
            self.log.clear()

    def downloads(self, file: str | None = None) -> list[Request]:
        return [request for request in self.log if request.is_download and file in (None, request.file)]

    def answer(self, request: Request, routes: dict[str, str]) -> Answer:
        for route, pattern in routes.items():
            if parts := re.fullmatch(pattern, urlsplit(request.target).path):
                request = replace(request, route=route, **{k: unquote(v) for k, v in parts.groupdict("main").items()})
                break
        with self._lock:
            answer = self._route(request)
            self.log.append(request)
            for injection in self._injections:
                if injection.times > 0 and injection.when(request):
                    injection.times -= 1
                    return injection.fault(answer)
        return answer

    def _route(self, request: Request) -> Answer:
        if self.mirror_status and request.route not in ("resolve", "cdn"):
            return Answer(self.mirror_status)
        if not request.route:
            return Answer(404)
        if request.repo in self.renamed:
            return Answer(307, {"Location": request.target.replace(request.repo, self.renamed[request.repo], 1)})
        if request.route == "cdn":
            if urlsplit(request.target).query != SIGNATURE:
                return Answer(403)
            content = self.repos[request.repo].commits[request.revision][request.file]
            # The CDN has a tag of its own, which is not the blob's name.
            return self._content(request, content, {"ETag": f'"{hashlib.md5(content).hexdigest()}-1"'})

        repo, credentials = self.repos.get(request.repo), request.headers["Authorization"]
        allowed = repo and (not repo.token or credentials == f"Bearer {repo.token}")
        if not allowed and not (repo and repo.gated):
            return refuse(401, "RepoNotFound")
        if not allowed and request.file:
            return refuse(403 if credentials else 401, "GatedRepo")
        commit = repo.refs.get(request.revision, request.revision)
        if commit not in repo.commits:
            return refuse(404, "RevisionNotFound")
        files = repo.commits[commit]
        if request.route == "info":
            return as_json({"id": request.repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if request.route == "tree":
            return as_json([tree_entry(*file) for file in files.items()])
        if request.file not in files:
            return refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        return self._file(request, commit, files[request.file])

    def _file(self, request: Request, commit: str, content: bytes) -> Answer:
        tag, place = f'"{etag(request.file, content)}"', f"{request.repo}/{commit}/{quote(request.file)}"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": tag}
        if is_lfs(request.file):
            headers |= {"X-Linked-Size": str(len(content)), "Location": f"{self.cdn_url}/{place}?{SIGNATURE}"}
            return Answer(302, headers, b"Found")
        if request.route == "resolve" and not self.mirror_status:
            # This answer doesn't give the file's size: its Content-Length is that of its own text.
            return Answer(307, headers | {"Location": f"/api/resolve-cache/models/{place}"}, b"Temporary Redirect")
        return self._content(request, content, {"X-Repo-Commit": commit, "ETag": tag})

    def _content(self, request: Request, content: bytes, headers: dict[str, str]) -> Answer:
        if request.headers.get("If-None-Match", "").removeprefix("W/") == headers["ETag"]:
            return Answer(304, headers)
        request.is_download = request.method == "GET"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not (wanted and self.honours_ranges):
            return Answer(200, headers, content)
        first, size = int(wanted[1]), len(content)
        last = min(int(wanted[2] or size), size - 1)
        if first > last:
            return Answer(416, {"Content-Range": f"bytes */{size}"})
        return Answer(206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, content[first : last + 1])
