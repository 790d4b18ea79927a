"""HTTP requests to a running server, and the routes' paths."""

import http.client
import json
import re
from contextlib import closing
from dataclasses import dataclass
from typing import Any

DEADLINE_SECONDS = 60
CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def media_type(self) -> str:
        return self.headers.get("Content-Type", "").split(";")[0]

    def json(self) -> Any:
        return json.loads(self.text)


class Server:
    def __init__(self, greeting: str) -> None:
        self.greeting = greeting
        # Scripts take the address from the end of the first line.
        self.url = greeting.splitlines()[0].split()[-1]

    def metrics_listener(self) -> "Server":
        return Server(re.search(r"Metrics are at (\S+)/metrics", self.greeting)[1])

    def send(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Reply:
        """Bytes are sent as they are, and anything else as JSON."""
        if not isinstance(body, bytes | None):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | (headers or {})
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=DEADLINE_SECONDS)) as link:
            try:
                link.request(method, path, body, headers or {})
                reply = link.getresponse()
                return Reply(reply.status, reply.headers, reply.read().decode())
            except TimeoutError:
                raise TimeoutError(f"waited {DEADLINE_SECONDS} s for {method} {path} {body!r:.300}") from None

    def get(self, path: str, headers: dict[str, str] | None = None) -> Reply:
        return self.send("GET", path, None, headers)

    def post(self, path: str, body: object, headers: dict[str, str] | None = None) -> Reply:
        return self.send("POST", path, body, headers)

    def ask(self, path: str, **body: object) -> Any:
        """The JSON of a request that must succeed."""
        reply = self.post(path, body)
        assert reply.status == 200, f"{path} gave {reply.status} for {body}: {reply.text}"
        return reply.json()
