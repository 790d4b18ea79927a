"""The recipe in docs/ray_batch.py, on a local Ray with two workers."""

import importlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODEL = str(ROOT / "tests" / "fixtures" / "families" / "llama3")

pytestmark = pytest.mark.skipif(
    not os.environ.get("VERIROW_TEST_RAY"), reason="Ray is slow to start. Set VERIROW_TEST_RAY=1 to run this."
)


@pytest.fixture
def recipe(monkeypatch: pytest.MonkeyPatch) -> Iterator[ModuleType]:
    """Starts a Ray that uses only loopback, and imports the recipe."""
    # Ray reads these when it is imported. With clusters off, it takes the loopback address and looks for no other.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "docs"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(ROOT / "docs")
    ray = importlib.import_module("ray")
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    # Ray's API server queries cloud metadata addresses, even with the dashboard and the usage statistics off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)

    # The paths of Ray's sockets would be too long under pytest's own folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Each worker holds one CPU, and the third reads and writes.
        resources = {"num_cpus": 3, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        ray.init("local", include_dashboard=False, _temp_dir=folder, **resources)
        try:
            yield importlib.import_module("ray_batch")
        finally:
            ray.shutdown()


def test_any_split_gives_the_bits_of_one_process(recipe: ModuleType, tmp_path: Path) -> None:
    parquet = importlib.import_module("pyarrow.parquet")
    rows = [{"id": index, "prompt": f"Count to {index}." + " Go on." * (index % 5)} for index in range(24)]
    source = tmp_path / "prompts.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    answerer = recipe.Answerer(MODEL, threads=2)
    with answerer.llm:
        expected: dict[str, Any] = answerer({name: [row[name] for row in rows] for name in ("id", "prompt")})
    # Every reply has its own logprob, so a lost, doubled or swapped row would show.
    assert len(set(expected["logprob"])) == len(rows)

    for batch_size in (1, 7):
        output = tmp_path / f"answers-{batch_size}"
        recipe.answer(str(source), str(output), MODEL, workers=2, threads=1, batch_size=batch_size)
        assert parquet.read_table(output).sort_by("id").to_pydict() == expected
