"""The check itself fails when one bit moves or one name goes, and passes on additions."""

import copy
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import observe_flags
import observe_metrics
import observe_models
import observe_replies
import outputs
import pytest
import recordings
import steady
from binaries import Build, output_of
from checkpoints import FAMILIES, Variants, read_tensors
from comparison import differences

from server import Reply

BUILD = Build.from_environment()
RELEASE = "c0d3765"


@pytest.fixture(scope="module")
def live() -> Iterator[dict[str, Reply]]:
    cases = observe_replies.CHATS | observe_replies.COMPLETION_CASES
    with BUILD.serve(FAMILIES / "llama3", "--draft-model", FAMILIES / "qwen2") as server:
        names = ["chat logprobs", "completion logprobs", "completion prompt logprobs"]
        yield {name: server.post(*cases[name]) for name in names} | {"metrics": server.get("/metrics")}


def found_in(name: str, reply: Reply, body: Any) -> list[str]:
    """The differences, had the server sent `body`."""
    observed = steady.whole(Reply(reply.status, reply.headers, json.dumps(body)))
    return list(differences(recordings.load(RELEASE, "replies")[name], observed))


def with_additions(value: Any) -> Any:
    if isinstance(value, dict):
        return {"new": 1} | {key: with_additions(item) for key, item in value.items()}
    return [with_additions(item) for item in value] if isinstance(value, list) else value


def test_the_last_bit_of_a_logprob_counts(live: dict[str, Reply]) -> None:
    body = live["chat logprobs"].json()
    entry = body["choices"][0]["logprobs"]["content"][1]
    entry["logprob"] = math.nextafter(entry["logprob"], 0)
    [difference] = found_in("chat logprobs", live["chat logprobs"], body)
    assert difference.startswith("[body][choices][0][logprobs][content][1][logprob] was ")


def test_the_last_bit_of_a_weight_counts(tmp_path: Path) -> None:
    recorded, variants, tensors = recordings.load(RELEASE, "models")["qwen3"], Variants(tmp_path), read_tensors("qwen3")
    assert not list(differences(recorded, observe_models.probe(BUILD, variants.with_tensors("qwen3", tensors))))
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] ^= 1
    found = "\n".join(differences(recorded, observe_models.probe(BUILD, variants.with_tensors("qwen3", tensors))))
    assert "[fingerprint] was" in found and "[logprobs][" in found and "[hash of every row] was" in found


def test_the_last_bit_of_a_dumped_logit_counts(tmp_path: Path) -> None:
    stored = recordings.FOLDER / RELEASE / "stored"
    path = min(shutil.copytree(stored, tmp_path / "stored").glob("logits/*.npy"))
    data = bytearray(path.read_bytes())
    data[128] ^= 1
    path.write_bytes(data)
    [difference] = differences(outputs.read(stored), outputs.read(tmp_path / "stored"))
    assert "[bits][0][0] was" in difference


@pytest.mark.parametrize("field", ["id", "created", "seed", "system_fingerprint", "usage"])
def test_a_field_that_goes_counts(live: dict[str, Reply], field: str) -> None:
    body = live["chat logprobs"].json()
    del body[field]
    assert found_in("chat logprobs", live["chat logprobs"], body) == [f"[body][{field}] is gone"]


def test_a_null_field_that_goes_counts(live: dict[str, Reply]) -> None:
    body = live["chat logprobs"].json()
    del body["choices"][0]["stop_reason"]
    assert found_in("chat logprobs", live["chat logprobs"], body) == ["[body][choices][0][stop_reason] is gone"]


def test_the_order_of_alternatives_counts(live: dict[str, Reply]) -> None:
    legacy, scored = live["completion logprobs"].json(), live["completion prompt logprobs"].json()
    for maps in (legacy["choices"][0]["logprobs"]["top_logprobs"], scored["choices"][0]["prompt_logprobs"]):
        maps[1] = dict(reversed(maps[1].items()))
    assert found_in("completion logprobs", live["completion logprobs"], legacy)
    assert found_in("completion prompt logprobs", live["completion prompt logprobs"], scored)


def test_a_flag_that_goes_counts_and_a_new_one_passes() -> None:
    text = output_of(BUILD.verirow, "serve", "--help")
    recorded = observe_flags.parse(text)

    def found(old: str, new: str) -> list[str]:
        assert old in text
        return list(differences(recorded, observe_flags.parse(text.replace(old, new))))

    assert found("--no-prefix-cache", "--no-cache") == ["[--no-prefix-cache] is gone"]
    assert found("[default: 8000]", "[default: 8001]") == ['[--port][default] was "8000" and is "8001"']
    assert found("[env: VERIROW_HOST=]", "") == ["[--host][variable] is gone"]
    assert not found("      --host <", "      --new <N>\n          New\n\n      --host <")
    assert not found("q8_0, q4_0", "q8_0, q6_k, q4_0")


def test_a_metric_that_goes_counts_and_a_new_one_passes(live: dict[str, Reply]) -> None:
    def found(old: str, new: str) -> list[str]:
        assert old in live["metrics"].text
        observed = observe_metrics.parse(live["metrics"].text.replace(old, new))
        return list(differences(recordings.load(RELEASE, "metrics"), observed))

    assert found("verirow_connections", "verirow_sockets") == ["[verirow_connections] is gone"]
    assert found("finished_reason=", "reason=") == ["[vllm:request_success_total][labels][finished_reason] is gone"]
    assert not found("# TYPE verirow_connections", "# TYPE new gauge\nnew 1\n# TYPE verirow_connections")
    assert not found('engine="0"', 'engine="0",new="1"')


def test_new_fields_pass(live: dict[str, Reply]) -> None:
    assert not found_in("chat logprobs", live["chat logprobs"], with_additions(live["chat logprobs"].json()))
    for part in recordings.PARTS:
        recorded = recordings.load(RELEASE, part)
        assert not list(differences(recorded, with_additions(recorded)))


@pytest.mark.parametrize(("was", "now"), [(0.0, -0.0), (1, 1.0), (1, True), (None, 0), ([1], [1, 2]), ({}, [])])
def test_values_that_python_may_call_equal_differ(was: object, now: object) -> None:
    assert list(differences(was, now)) and not list(differences(was, copy.deepcopy(was)))
