"""The page's Classify mode."""

import re
from typing import Any

import pytest
from page_harness import MARKUP, classify, figure, page, post, tab, visit
from playwright.sync_api import Locator, Page, expect

# pytest finds these fixtures by their names in this module.
__all__ = ["page", "tab"]

ROUTE = "/v1/likelihoods"
TEXT = "I <i>loved</i> it."


def bar_values(result: Locator) -> list[float]:
    return [float(value) for value in result.get_by_role("meter").evaluate_all("all => all.map(b => b.ariaValueNow)")]


def share(probability: float) -> str:
    return "<0.01%" if probability < 0.0001 else f"{100 * probability:.2f}%"


def classify_and_replay(page: Page, url: str, *labels: str) -> tuple[Locator, Any, Any]:
    """Returns the page's result, the body that the page sent, and the route's own reply to that body."""
    with page.expect_request(f"**{ROUTE}") as request:
        result = classify(page, TEXT, *labels)
    body = request.value.post_data_json
    return result, body, post(url, ROUTE, **body)


def test_the_bars_have_the_routes_numbers_and_markup_stays_text(page: Page, url: str) -> None:
    labels = ["Negative", "Positive", MARKUP]
    visit(page, url)
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_role("radio", name="Classify").check()
    page.get_by_label("Instruction").fill("Name the mood.")
    result, body, reply = classify_and_replay(page, url, " Negative ", "", "Positive", MARKUP)
    question = f"Name the mood.\n\nLabels:\nNegative\nPositive\n{MARKUP}\n\nText:\n{TEXT}"
    assert body == {"messages": [{"role": "user", "content": question}], "candidates": labels}

    probabilities = [entry["probability"] for entry in reply["data"]]
    assert bar_values(result) == probabilities
    drawn = result.get_by_role("meter").evaluate_all("all => all.map(bar => getComputedStyle(bar).backgroundImage)")
    widths = [float(re.findall(r"([\d.e-]+)%", image)[0]) / 100 for image in drawn]
    assert widths == pytest.approx(probabilities, abs=1e-4)
    assert result.locator(".name").all_inner_texts() == labels
    assert result.locator(".share").all_inner_texts() == [share(probability) for probability in probabilities]
    assert result.locator(".best .name").inner_text() == labels[probabilities.index(max(probabilities))]
    assert figure(result, "Total probability") == share(reply["total_probability"])

    result.locator("summary").last.press("Enter")
    details = result.locator("details[open]")
    entry = reply["data"][-1]
    texts = details.locator("td:nth-child(1)")
    expect(texts.last).not_to_be_empty()
    assert "".join(texts.all_inner_texts()) == MARKUP.replace(" ", "␣") + "<|im_end|>"
    assert details.locator("td:nth-child(2)").all_inner_texts() == [str(token) for token in entry["token_ids"]]
    assert details.locator("td:nth-child(3)").all_inner_texts() == [f"{value:.3f}" for value in entry["token_logprobs"]]
    expect(details.locator(".logprob")).to_contain_text(f"{entry['logprob']:.3f}")
    assert page.locator("img, b, i").count() == 0
    assert page.locator("html, #scroller").evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")


def test_a_model_without_a_template_gets_a_prompt(page: Page, url: str) -> None:
    page.route("**/tokenizer_info", lambda route: route.fulfill(json={"chat_template": None}))
    visit(page, url)
    expect(page.get_by_role("radio", name="Chat")).to_be_disabled()
    result, body, reply = classify_and_replay(page, url, "good", "good enough")
    assert body["prompt"].endswith(f"{TEXT}\n\nLabel:")
    assert body["candidates"] == [" good\n", " good enough\n"]
    assert bar_values(result) == [entry["probability"] for entry in reply["data"]]


def test_only_a_low_total_has_a_hint(page: Page, url: str) -> None:
    entry = {"logprob": -1.0, "probability": 0.5, "token_ids": [5], "token_logprobs": [-1.0]}
    reply: dict[str, Any] = {"data": [entry | {"index": index} for index in range(2)]}
    page.route(f"**{ROUTE}", lambda route: route.fulfill(json=reply))
    visit(page, url)
    for total, hints in [(0.51, 0), (0.49, 1)]:
        reply["total_probability"] = total
        assert classify(page, TEXT, "yes", "no").get_by_text("none of these labels").count() == hints


def test_bad_labels_are_named_and_the_text_comes_back(tab: Page, url: str) -> None:
    # The `page` fixture would fail this test, because the browser logs the status 400 as an error.
    visit(tab, url)
    tab.get_by_role("radio", name="Classify").check()
    tab.locator("#input").fill(TEXT)
    for labels, message in [("yes", "at least two labels"), ("yes\nyes", "has the same tokens")]:
        tab.locator("#labels").fill(labels)
        tab.locator("#input").press("Enter")
        expect(tab.get_by_role("alert")).to_contain_text(message)
        expect(tab.locator("#input")).to_have_value(TEXT)
        expect(tab.locator(".classification")).to_have_count(0)
