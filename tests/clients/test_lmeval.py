"""lm-eval through the server, against its own transformers back end."""

import json

import lm_eval
import pytest
from conftest import FIXTURES, MODEL
from lm_eval.tasks import TaskManager

EXPECTED = json.loads((FIXTURES / "lmeval.json").read_text("utf-8"))


@pytest.mark.parametrize("backend", ["huggingface", "remote"])
def test_results_equal_those_of_transformers(url: str, backend: str) -> None:
    tokenizer = {"tokenizer_backend": backend, **({"tokenizer": MODEL} if backend == "huggingface" else {})}
    samples = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": MODEL, "base_url": f"{url}/v1/completions", **tokenizer},
        batch_size=4,
        tasks=list(EXPECTED),
        task_manager=TaskManager(include_path="lmeval", include_defaults=False),
    )["samples"]
    served, wanted = (
        [answer for answers in questions for answer in answers]
        for questions in ([sample["filtered_resps"] for sample in samples["facts_choice"]], EXPECTED["facts_choice"])
    )
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, wanted, strict=True))
    print(f"log-likelihoods differ by at most {worst:.1e}")
    assert worst < 1e-3
    assert [greedy for _, greedy in served] == [greedy for _, greedy in wanted]
    assert {greedy for _, greedy in wanted} == {True, False}
    assert [sample["filtered_resps"] for sample in samples["facts_written"]] == EXPECTED["facts_written"]
