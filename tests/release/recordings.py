"""The parts of a recording, and their files in a release's folder."""

import json
from pathlib import Path
from typing import Any

import observe_flags
import observe_http
import observe_metrics
import observe_models
import observe_openapi
import observe_replies
import observe_stored
from comparison import Observation

FOLDER = Path(__file__).resolve().parent
LINE_CHARACTERS = 600

# Each takes a build and a scratch folder, which has a copy of the release's stored files in `stored`.
PARTS = {
    "replies": observe_replies.observe,
    "models": observe_models.observe,
    "http": observe_http.observe,
    "openapi": observe_openapi.observe,
    "flags": observe_flags.observe,
    "metrics": observe_metrics.observe,
    "stored": observe_stored.observe,
}


def releases() -> list[str]:
    return sorted(path.parent.name for path in FOLDER.glob("*/stored"))


def recorded_parts() -> list[tuple[str, str]]:
    """Only the latest release has all parts. Of an earlier one, what users stored must still open."""
    return sorted((path.parent.name, path.stem) for path in FOLDER.glob("*/*.json"))


def load(release: str, part: str) -> Observation:
    return json.loads((FOLDER / release / f"{part}.json").read_text("utf-8"))


def save(release: str, part: str, observation: Observation) -> None:
    (FOLDER / release / f"{part}.json").write_text(layout(observation, "") + "\n", "utf-8")


def layout(value: Any, indent: str) -> str:
    """JSON in which whatever is short has one line, so that it is small and still has a readable diff."""
    line, inner = json.dumps(value, separators=(",", ":")), indent + " "
    if isinstance(value, dict) and (len(line) > LINE_CHARACTERS or not indent):
        items = [f"{inner}{json.dumps(key)}:{layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + "}"
    if isinstance(value, list) and len(line) > LINE_CHARACTERS and isinstance(value[-1], dict | list):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in value) + "]"
    return line
