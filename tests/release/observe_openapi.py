"""The OpenAPI document's operations and property names. How its schemas are named and composed is free."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from binaries import Build
from checkpoints import FAMILIES
from comparison import Observation, as_set


def properties(document: Any, schema: Any, path: str = "", within: tuple[str, ...] = ()) -> Iterator[str]:
    """Paths such as `.choices[].logprobs`. `within` has the references on the way here, to end a recursion."""
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from properties(document, target, path, (*within, reference))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from properties(document, inner, f"{path}.{name}", within)
    for inner in [*schema.get("allOf", []), *schema.get("anyOf", []), *schema.get("oneOf", [])]:
        yield from properties(document, inner, path, within)
    yield from properties(document, schema.get("items"), f"{path}[]", within)
    yield from properties(document, schema.get("additionalProperties"), f"{path}.*", within)


def observe(build: Build, _: Path) -> Observation:
    with build.serve(FAMILIES / "llama3") as server:
        document = server.get("/openapi.json").json()

    def contents(holder: dict[str, Any]) -> Observation:
        by_type = holder.get("content", {})
        return {kind: as_set(properties(document, media.get("schema"))) for kind, media in by_type.items()}

    return {
        f"{method.upper()} {path}": {
            "operationId": operation.get("operationId"),
            "parameters": as_set(parameter["name"] for parameter in operation.get("parameters", [])),
            "request": contents(operation.get("requestBody", {})),
            "responses": {status: contents(response) for status, response in operation["responses"].items()},
        }
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
