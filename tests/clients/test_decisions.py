"""TypeSafe's and OpenAI's clients for decisions, and the jevcompat conformance suite."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx2
import openai
import pytest
from conftest import serving
from template_harness import copy_of_model, post
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient, TypeSafeUnprocessableEntityError

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{% endfor %}assistant:{{ '\\n' }}"


@pytest.fixture(scope="module")
def tiny_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    folder = copy_of_model(tmp_path_factory.mktemp("decisions"), TEMPLATE)
    # With about one token for each byte, jevcompat's 255 options take 11,000 tokens.
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 16384}
    (folder / "config.json").write_text(json.dumps(config))
    with serving(str(folder), "--served-model-name", "tiny") as url:
        yield url


def test_jevcompat_finds_no_violation(tiny_url: str, tmp_path: Path) -> None:
    report = tmp_path / "report.json"
    command = [Path(sys.executable).with_name("jevcompat"), "test", tiny_url, "--json", report]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(report.read_text())["summary"]["SHOULD"]["failed"] == 0, done.stdout


def test_typesafes_client_sends_zstd_and_reads_every_answer(tiny_url: str) -> None:
    state = {"ticket": "The tap leaks. " * 80}
    questions = {
        "urgent": Noul(instructions="Is it urgent?"),
        "trade": Choice(instructions="Who fixes it?", criteria={"plumber": "Pipes", "roofer": None}),
        "damage": Score(instructions="How bad is it?", criteria=["Harmless", {"label": "Severe"}]),
    }
    sent: list[httpx2.Request] = []
    http_client = httpx2.Client(event_hooks={"request": [sent.append]})
    with TypeSafeClient(api_key="none", base_url=tiny_url, http_client=http_client) as client:
        reply = client.system_one(state=state, questions=questions)
        assert [model.name for model in client.models.list().models] == ["tiny"]
        with pytest.raises(TypeSafeUnprocessableEntityError, match=r"questions\.trade\.criteria: .*at least 2"):
            client.system_one(state="a", questions={"trade": Choice(criteria={"plumber": None})})
    assert sent[0].headers["content-encoding"] == "zstd"

    body = {"state": state, "questions": {name: question.model_dump() for name, question in questions.items()}}
    plain = post(f"{tiny_url}/v1/systemone", body)["answers"]
    assert reply.nouls["urgent"].noul == plain["urgent"]["noul"]
    assert reply.choices["trade"].probabilities == plain["trade"]["probabilities"]
    assert reply.scores["damage"].legend == {0: "Harmless", 1: {"label": "Severe"}}


def test_openais_client_validates_every_answer(tiny_url: str) -> None:
    client = openai.OpenAI(base_url=f"{tiny_url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
    parts = [{"type": "input_text", "text": "The tap leaks."}, {"type": "input_json", "data": {"floor": 2}}]
    decision = client.decisions.create(
        model="tiny",
        input=[{"role": "user", "content": parts}],
        questions=[
            {"type": "predicate", "instructions": "Is it urgent?"},
            {
                "type": "choice",
                "name": "typed",
                "instructions": "Is it?",
                "choices": [{"value": True}, {"value": "true"}],
            },
            {"type": "score", "instructions": "How bad?", "levels": [{"label": "low"}, {"label": "high"}]},
        ],
        prompt_cache_key="tickets",
        safety_identifier="someone",
    )
    predicate, choice, score = decision.answers
    assert predicate.name is None and 0 < predicate.probability < 1
    assert choice.name == "typed" and [entry.value for entry in choice.probabilities] == [True, "true"]
    assert choice.choice == max(choice.probabilities, key=lambda entry: entry.probability).value
    assert [(entry.value, entry.label) for entry in score.probabilities] == [(0, "low"), (1, "high")]
    assert score.score == score.probabilities[1].probability
    assert decision.usage.total_tokens == decision.usage.input_tokens > 0
