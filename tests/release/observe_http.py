"""What surrounds the routes: paths, methods, bodies, keys, the operator's limits and headers."""

from pathlib import Path

import steady
from binaries import Build
from checkpoints import FAMILIES
from comparison import Observation, as_set

from server import CHAT, COMPLETIONS, GENERATE, Reply, Server

POSTS = [CHAT, COMPLETIONS, GENERATE, "/tokenize", "/detokenize"]
GETS = ["/tokenizer_info", "/v1/models", "/v1/models/tiny", "/health", "/metrics", "/openapi.json", "/"]
ALLOWED, OTHER = "https://app.example.com", "https://other.example.com"
KEY = {"Authorization": "Bearer sesame"}
LISTS = ["Allow", "Vary", *(f"Access-Control-{name}" for name in ("Allow-Methods", "Allow-Headers", "Expose-Headers"))]
VALUES = ["WWW-Authenticate", "Access-Control-Max-Age"]

BODIES = {
    "empty": b"",
    "cut": b'{"prompt": "a"',
    "trailing text": b'{"prompt": "a"} x',
    "a list": b"[]",
    "null": b"null",
    "not UTF-8": b'{"prompt": "\xff"}',
    "half a surrogate pair": b'{"prompt": "\\ud800"}',
    "NaN": b'{"prompt": "a", "unknown": NaN}',
    "a byte-order mark": b'\xef\xbb\xbf{"prompt": "a"}',
    "white space": b' \r\n{"prompt": "a"}\n',
    "a repeated key": b'{"prompt": 5, "prompt": "a"}',
    "an escaped key": b'{"\\u0070rompt": "a"}',
    "an exponent": b'{"prompt": "a", "max_tokens": 1e0}',
    "64 deep": b'{"prompt": "a", "unknown": ' + b"[" * 63 + b"]" * 63 + b"}",
    "65 deep": b'{"prompt": "a", "unknown": ' + b"[" * 64 + b"]" * 64 + b"}",
    "brackets in a string": b'{"prompt": "a", "unknown": "\\"' + b"[" * 99 + b'"}',
    "too many values": b'{"prompt": "a", "unknown": [' + b"0," * 4_000_000 + b"0]}",
}


def head(reply: Reply) -> Observation:
    seen = steady.refusal(reply) if reply.status >= 400 else {"status": reply.status}
    seen["media type"] = reply.media_type
    for name in LISTS:
        if name in reply.headers:
            seen[name] = as_set(item.strip().lower() for item in ",".join(reply.headers.get_all(name)).split(","))
    seen |= {name: reply.headers[name] for name in VALUES if name in reply.headers}
    seen |= {"Retry-After": reply.headers["Retry-After"].isdigit()} if "Retry-After" in reply.headers else {}
    return seen


def origins(server: Server) -> Observation:
    def granted(reply: Reply) -> Observation:
        # Its absence is what keeps another site out, so that is pinned too.
        return head(reply) | {"allowed origin": reply.headers["Access-Control-Allow-Origin"]}

    question = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-sdk"}
    seen = {"no origin": granted(server.get("/v1/models", KEY))}
    for origin in (ALLOWED, OTHER):
        seen[f"preflight from {origin}"] = granted(server.send("OPTIONS", CHAT, None, {"Origin": origin} | question))
        seen[f"request from {origin}"] = granted(server.get("/v1/models", {"Origin": origin} | KEY))
        seen[f"refusal from {origin}"] = granted(server.post(CHAT, {}, {"Origin": origin}))
    return seen


def open_server(server: Server) -> Observation:
    seen = {f"GET {path}": head(server.get(path)) for path in [*GETS, *POSTS, "/nowhere", "/v1/models/a/b", "/health/"]}
    seen |= {f"POST {path}": head(server.post(path, {})) for path in [*GETS, *POSTS, "/nowhere"]}
    seen |= {f"body: {name}": head(server.post(COMPLETIONS, body)) for name, body in BODIES.items()}
    seen |= {
        f"too large for {path}": head(server.post(path, b"", {"Content-Length": str(2**25 + 1)})) for path in POSTS
    }
    for media_type in ("text/plain", "application/x-www-form-urlencoded"):
        seen[f"sent as {media_type}"] = head(server.post("/tokenize", {"prompt": "a"}, {"Content-Type": media_type}))
    for length in (1, 200, 201):
        echoed = server.get("/health", {"X-Request-Id": "r" * length}).headers["X-Request-Id"]
        seen[f"a request id of {length} bytes"] = {"has one": bool(echoed), "is echoed": echoed == "r" * length}
    stream = server.post(COMPLETIONS, {"prompt": "a", "stream": True})
    seen["a stream"] = head(stream) | {"Cache-Control": stream.headers["Cache-Control"]}
    seen["a query"] = head(server.get("/v1/models?limit=1"))
    for seed in (None, -1):
        first = server.ask(COMPLETIONS, prompt="a", seed=seed, logprobs=0)
        again = server.ask(COMPLETIONS, prompt="a", seed=first["seed"], logprobs=0)
        seen[f"the seed {seed} replays"] = 0 <= first["seed"] < 2**53 and first["choices"] == again["choices"]
    return seen | {"origins": origins(server)}


def guarded_server(server: Server) -> Observation:
    seen = {f"GET {path}": head(server.get(path)) for path in [*GETS, "/nowhere"]}
    seen |= {f"POST {path}": head(server.post(path, {})) for path in POSTS}
    for value in ("Bearer sesame", "bearer  sesame", "Bearer Sesame", "Bearer", "Basic sesame", "sesame"):
        seen[f"key: {value}"] = head(server.get("/v1/models", {"Authorization": value}))
    for params in ({"logprobs": 5}, {"logprobs": 6}, {"logprobs": -1}, {"prompt_logprobs": 6}, {"logprobs": 5, "n": 9}):
        body = {"token_ids": [1], "sampling_params": {"max_tokens": 2} | params}
        seen[f"limits: {params}"] = head(server.post(GENERATE, body, KEY))
    return seen | {"origins": origins(server)}


def observe(build: Build, _: Path) -> Observation:
    model = FAMILIES / "llama3"
    with build.serve(model) as server:
        seen = {"open": open_server(server)}
    limits = ["--max-logprobs", "5", "--max-logprob-cells", "50"]
    with build.serve(model, "--api-key", "sesame", "--allow-origin", "HTTPS://App.example.com:443/", *limits) as server:
        seen["guarded"] = guarded_server(server)
    with build.serve(model, "--client-timeout", "1") as server:
        seen["a body that stalls"] = head(server.post("/tokenize", b"{", {"Content-Length": "9"}))
    with build.serve(model, "--allow-origin", "*", "--metrics-port", "0") as server:
        seen["any origin"] = origins(server)
        for name, listener in [("main port", server), ("metrics port", server.metrics_listener())]:
            seen[name] = {path: head(listener.get(path)) for path in ("/health", "/metrics", "/v1/models")}
    return seen
