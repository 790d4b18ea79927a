"""What the docs promise around the routes: media types, keys, headers and the errors that programs act on."""

from pathlib import Path

import steady
from binaries import Build
from checkpoints import FAMILIES
from comparison import Observation, as_set

from server import CHAT, COMPLETIONS, Reply, Server

GETS = ["/tokenizer_info", "/v1/models", "/v1/models/tiny", "/health", "/metrics", "/openapi.json", "/"]
ORIGIN = "https://app.example.com"
KEY = {"Authorization": "Bearer sesame"}

BODIES = {
    "a byte-order mark": b'\xef\xbb\xbf{"prompt": "a"}',
    "white space": b' \r\n{"prompt": "a"}\n',
    "an unknown field": b'{"prompt": "a", "unknown": 1}',
    "a null field": b'{"prompt": "a", "temperature": null}',
    "64 deep": b'{"prompt": "a", "unknown": ' + b"[" * 63 + b"]" * 63 + b"}",
}


def head(reply: Reply) -> Observation:
    seen = steady.refusal(reply) if reply.status >= 400 else {"status": reply.status}
    seen["media type"] = reply.media_type
    if "WWW-Authenticate" in reply.headers:
        seen["WWW-Authenticate"] = reply.headers["WWW-Authenticate"]
    if "Retry-After" in reply.headers:
        seen["Retry-After"] = reply.headers["Retry-After"].isdigit()
    return seen


def origins(server: Server) -> Observation:
    """Returns what a browser looks at before it lets an allowed page call the API and read its reply."""
    question = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-sdk"}
    preflight = server.send("OPTIONS", CHAT, None, {"Origin": ORIGIN} | question)
    reply = server.get("/v1/models", {"Origin": ORIGIN} | KEY)

    def listed(reply: Reply, header: str) -> Observation:
        return as_set(item.strip().lower() for item in reply.headers[header].split(","))

    return {
        "the preflight succeeds": 200 <= preflight.status < 300,
        "allowed origin": [one.headers["Access-Control-Allow-Origin"] for one in (preflight, reply)],
        "allowed headers": listed(preflight, "Access-Control-Allow-Headers"),
        "exposed headers": listed(reply, "Access-Control-Expose-Headers"),
    }


def open_server(server: Server) -> Observation:
    seen = {f"GET {path}": head(server.get(path)) for path in GETS}
    seen |= {f"body: {name}": head(server.post(COMPLETIONS, body)) for name, body in BODIES.items()}
    for media_type in ("text/plain", "application/x-www-form-urlencoded"):
        seen[f"sent as {media_type}"] = head(server.post("/tokenize", {"prompt": "a"}, {"Content-Type": media_type}))
    seen["a request id is echoed"] = server.get("/health", {"X-Request-Id": "run-7"}).headers["X-Request-Id"]
    seen["a stream"] = head(server.post(COMPLETIONS, {"prompt": "a", "stream": True}))
    seen["another model"] = head(server.post(COMPLETIONS, {"prompt": "a", "model": "other"}))
    seen["a long prompt"] = head(server.post(COMPLETIONS, {"prompt": [5] * 300}))
    for seed in (None, -1):
        first = server.ask(COMPLETIONS, prompt="a", seed=seed, logprobs=0)
        again = server.ask(COMPLETIONS, prompt="a", seed=first["seed"], logprobs=0)
        seen[f"the seed {seed} replays"] = 0 <= first["seed"] < 2**53 and first["choices"] == again["choices"]
    return seen


def guarded_server(server: Server) -> Observation:
    seen = {f"GET {path}": head(server.get(path)) for path in GETS}
    for headers in (KEY, {"x-api-key": "sesame"}):
        seen[f"a key in {next(iter(headers))}"] = head(server.get("/v1/models", headers))
    return seen | {"origins": origins(server)}


def observe(build: Build, _: Path) -> Observation:
    model = FAMILIES / "llama3"
    with build.serve(model) as server:
        seen = {"open": open_server(server)}
    with build.serve(model, "--api-key", "sesame", "--allow-origin", ORIGIN) as server:
        seen["guarded"] = guarded_server(server)
    with build.serve(model, "--allow-origin", "*", "--metrics-port", "0") as server:
        seen["any origin"] = origins(server)
        seen["metrics port"] = head(server.metrics_listener().get("/metrics"))
    return seen
