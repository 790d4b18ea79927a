"""The page at `/`, in Debian's Chromium."""

import json
import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy
import pytest
import safetensors.numpy
from conftest import FIXTURES, serving
from playwright.sync_api import Locator, Page, expect, sync_playwright

TINY_MODEL = FIXTURES / "families" / "llama3"
QUESTION = "Name a colour."
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# Above 2^53, where a JavaScript number would round it.
SEED = 18446744073709551557

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab() -> Iterator[Page]:
    """One for all tests, since opening one takes longer than most of them."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=["--disable-gpu"])
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(tab: Page) -> Iterator[Page]:
    """Fails the test if the page logs an error, or asks another origin for anything."""
    errors, addresses = [], []
    listeners = {
        "pageerror": lambda error: errors.append(str(error)),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: addresses.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1000, "height": 700})
    tab.mouse.move(0, 0)
    yield tab
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [error for error in errors if "status of 401" not in error] == []
    assert [address for address in addresses if not address.startswith(tab.url)] == []


def visit(page: Page, url: str, **settings: object) -> None:
    page.goto(url)
    expect(page.locator("#model")).to_contain_text("tokens of context")
    for name, value in {"max_tokens": 8, "seed": SEED, **settings}.items():
        page.locator(f"[name={name}]").fill(str(value))


def finished_reply(page: Page) -> Locator:
    reply = page.locator(".reply:visible").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def send(page: Page, text: str) -> Locator:
    page.locator("#input").fill(text)
    page.keyboard.press("Enter")
    return finished_reply(page)


def score(page: Page, text: str) -> Locator:
    page.get_by_label("Score a text").check()
    return send(page, text)


def continued(page: Page, version: int) -> Locator:
    expect(page.locator(".versions")).to_contain_text(f"Version {version} of")
    return finished_reply(page)


def tab_to(page: Page, selector: str, key: str) -> None:
    for _ in range(30):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"{key} doesn't reach {selector}")


def figure(reply: Locator, name: str) -> str:
    return reply.locator(f"dt:text-is('{name}') + dd").inner_text()


def percent(logprob: float) -> str:
    value = 100 * math.exp(logprob)
    return "<0.01%" if value < 0.01 else f"{value:.2f}%"


def shown_percents(reply: Locator) -> list[str]:
    names = reply.locator(".token").evaluate_all("tokens => tokens.map(token => token.ariaLabel)")
    return [name.rpartition(", ")[2] for name in names]


def post(url: str, path: str, **body: object) -> Any:
    return httpx.post(url + path, json=body, timeout=60).raise_for_status().json()


def entries_of(chunks: list[Any]) -> list[Any]:
    channels = [
        channel for chunk in chunks for choice in chunk["choices"] for channel in (choice["logprobs"] or {}).values()
    ]
    return sorted((entry for channel in channels for entry in channel), key=lambda entry: entry["position"])


def ask(url: str) -> tuple[list[int], list[Any]]:
    """The prompt's ids and the generated tokens' entries, for what `visit` and `send` would ask."""
    fields = {"seed": SEED, "max_tokens": 8, "logprobs": True, "top_logprobs": 5, "return_token_ids": True}
    reply = post(url, "/v1/chat/completions", messages=[{"role": "user", "content": QUESTION}], **fields)
    return reply["prompt_token_ids"], entries_of([reply])


def copied_curl(page: Page, reply: Locator) -> str:
    reply.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def run_curl(command: str, **variables: str) -> list[Any]:
    output = subprocess.check_output(["sh", "-c", command], env=os.environ | variables, text=True, timeout=60)
    return [json.loads(line.removeprefix("data: ")) for line in output.split("\n") if line.startswith("data: {")]


def answer_with(page: Page, path: str, *events: object) -> None:
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route(f"**{path}", lambda route: route.fulfill(content_type="text/event-stream", body=body))


def chat_chunk(*tokens: tuple[str, str]) -> dict[str, Any]:
    lists: dict[str, list[Any]] = {"content": [], "reasoning_content": [], "other": []}
    for position, (channel, text) in enumerate(tokens):
        own = {"token": text, "token_id": 100 + position, "logprob": -1.0, "bytes": list(text.encode())}
        lists[channel].append(own | {"position": position, "top_logprobs": [own]})
    return {"choices": [{"logprobs": lists}]}


def test_a_chat_shows_the_probabilities_that_the_api_gives(page: Page, url: str) -> None:
    _, entries = ask(url)
    visit(page, url)
    reply = send(page, QUESTION)
    assert shown_percents(reply) == [percent(entry["logprob"]) for entry in entries]
    bands = reply.locator(".token").evaluate_all("tokens => tokens.map(token => Number(token.dataset.band))")
    assert bands == [sum(math.exp(entry["logprob"]) < edge for edge in (0.9, 0.6, 0.3, 0.1)) for entry in entries]
    assert figure(reply, "Seed") == str(SEED)

    reply.locator(".token").nth(1).hover()
    expect(page.get_by_role("dialog")).to_be_visible()
    shown = page.locator("#alternatives .probability").all_inner_texts()
    assert shown[:5] == [percent(other["logprob"]) for other in entries[1]["top_logprobs"]]

    first_answer = reply.locator(".content").text_content()
    with page.expect_request("**/v1/chat/completions") as second:
        send(page, "Another.")
    history = [message["content"] for message in second.value.post_data_json["messages"]]
    assert history == [QUESTION, first_answer, "Another."]

    page.locator(".token").first.click()
    page.locator("#alternatives button").nth(1).click()
    continued(page, 2)
    expect(page.locator(".message")).to_have_text([QUESTION])
    page.get_by_label("Previous version").click()
    expect(page.locator(".message")).to_have_text([QUESTION, "Another."])


def test_the_keyboard_alone_continues_from_an_alternative(page: Page, url: str) -> None:
    prompt, entries = ask(url)
    page.goto(url)
    for target, text in [("[name=max_tokens]", "8"), ("[name=seed]", str(SEED)), ("#input", QUESTION)]:
        tab_to(page, target, "Shift+Tab" if target == "#input" else "Tab")
        page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    original = finished_reply(page).locator(".content").text_content()
    tab_to(page, ".token", "Shift+Tab")
    expect(page.locator(".token[tabindex='0']")).to_have_count(1)
    for key in ["End", "Home", "ArrowRight", "ArrowDown", "Escape"]:
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator(".token").nth(1)).to_be_focused()
    for key in ["ArrowDown", "ArrowDown", "ArrowDown", "Enter"]:
        page.keyboard.press(key)

    reply, picked = continued(page, 2), entries[1]["top_logprobs"][2]
    ids = [*prompt, entries[0]["token_id"], picked["token_id"]]
    rest = post(url, "/v1/completions", prompt=ids, seed=SEED, max_tokens=8, logprobs=0)["choices"][0]
    logprobs = [entries[0]["logprob"], picked["logprob"], *rest["logprobs"]["token_logprobs"]]
    assert shown_percents(reply) == [percent(logprob) for logprob in logprobs]
    assert reply.locator(".content").text_content() == entries[0]["token"] + picked["token"] + rest["text"]
    expect(reply.locator(".picked")).to_be_focused()

    tab_to(page, "[aria-label='Previous version']", "Tab")
    page.keyboard.press("Enter")
    assert continued(page, 1).locator(".content").text_content() == original


def test_a_scored_text_has_its_totals_and_can_be_continued(page: Page, url: str) -> None:
    text = f"In 1969 🦀\n\n{MARKUP}"
    choice = post(url, "/v1/completions", prompt=text, max_tokens=0, prompt_logprobs=5, return_token_ids=True)
    ids, rows = (choice["choices"][0][field] for field in ("prompt_token_ids", "prompt_logprobs"))
    logprobs = [row[str(token)]["logprob"] for token, row in zip(ids[1:], rows[1:], strict=True)]
    visit(page, url, max_tokens=2)
    reply = score(page, text)
    assert reply.locator(".content").text_content() == text
    assert shown_percents(reply) == ["not scored", *map(percent, logprobs)]
    assert figure(reply, "Logprob") == f"{sum(logprobs):.3f}"
    assert figure(reply, "Perplexity") == f"{math.exp(-sum(logprobs) / len(logprobs)):.2f}"

    # The alternatives here are digits, which JavaScript reorders as the keys of an object.
    position = 4
    third = next(int(token) for token, entry in rows[position].items() if entry["rank"] == 3)
    reply.locator(".token").nth(position).click()
    with page.expect_request(lambda request: '"stream":true' in (request.post_data or "")) as request:
        page.locator("#alternatives button").nth(2).click()
    assert request.value.post_data_json["prompt"] == [*ids[:position], third]


def test_a_continuation_finishes_a_character_that_its_prompt_began(page: Page, url: str) -> None:
    visit(page, url, max_tokens=3, temperature=0)
    score(page, "🦀🦀🦀🦀🦀").locator(".token:empty").last.click()
    page.locator("#alternatives [aria-current=true]").click()
    assert continued(page, 2).locator(".content").text_content().startswith("🦀🦀🦀🦀🦀")


def test_picking_the_end_token_ends_the_reply(page: Page, url: str) -> None:
    visit(page, url)
    tokens = score(page, "Bye.<|im_end|>").locator(".token")
    count = tokens.count()
    tokens.last.click()
    page.locator("#alternatives [aria-current=true]").click()
    assert continued(page, 2).locator(".token").count() == count


def test_kept_drafts_are_marked_and_counted(page: Page, drafting_url: str) -> None:
    visit(page, drafting_url, max_tokens=24, temperature=0)
    reply = send(page, "Repeat this: " + "one two three four five, " * 4)
    kept = reply.locator(".token.kept")
    assert kept.count() == int(figure(reply, "Drafts kept").split()[0]) > 0
    expect(kept.first).to_have_css("border-bottom-style", "none")
    page.get_by_role("switch").check()
    expect(kept.first).to_have_css("border-bottom-style", "solid")
    expect(reply.locator(".token").first).to_have_css("border-bottom-style", "none")


def test_stop_keeps_the_tokens_so_far(page: Page, url: str) -> None:
    visit(page, url, max_tokens=8000)
    endless = {"ignore_eos": True}
    page.route("**/v1/chat/*", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    page.locator("#input").fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator(".token").first).to_be_visible()
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(finished_reply(page).locator(".ending")).to_have_text("Stopped")
    expect(page.locator(".token").first).to_be_visible()
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()


@pytest.mark.parametrize("ending", ["stop", "lost server"])
def test_a_message_without_a_reply_comes_back_before_the_next_one(page: Page, url: str, ending: str) -> None:
    visit(page, url)
    waiting = []
    page.route("**/v1/chat/completions", lambda route: waiting.append(route))
    page.locator("#input").fill("first")
    with page.expect_request("**/v1/chat/completions"):
        page.keyboard.press("Enter")
    # The route's handler may run after the request's event.
    while not waiting:
        page.wait_for_timeout(10)
    page.keyboard.type("sec")
    if ending == "stop":
        page.locator("#send").click()
    else:
        waiting[0].fulfill(content_type="text/event-stream", body=": keep-alive\n\n")
    expect(page.locator("#input")).to_have_value("first\n\nsec")
    page.locator("#input").focus()
    page.keyboard.type("ond")
    expect(page.locator("#input")).to_have_value("first\n\nsecond")


def test_markup_stays_text_in_messages_reasoning_replies_and_errors(page: Page, url: str) -> None:
    visit(page, url)
    thinking = [("other", "<think>"), ("reasoning_content", MARKUP), ("other", "</think>")]
    answer_with(
        page, "/v1/chat/completions", chat_chunk(*thinking, ("content", MARKUP)), {"error": {"message": MARKUP}}
    )
    reply = send(page, MARKUP)
    reply.locator(".content .token").click()
    for selector in [".message", ".reasoning", ".content", "#error"]:
        expect(page.locator(selector)).to_have_text(MARKUP)
    expect(page.locator("#alternatives .label")).to_have_text(MARKUP.replace(" ", "␣"))
    expect(reply.locator(".ending")).to_have_text("Cut off by an error")
    assert page.locator("img, b").count() == 0


def test_a_key_is_asked_for_and_curl_replays_the_reply_without_holding_it(page: Page) -> None:
    key, message = "sk-page-test", 'it\'s "$HOME" `id` \\n\nJSON\n"seed":"1"'
    with serving(str(TINY_MODEL), "--api-key", key) as url:
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text("Enter an API key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.insert_text(key)
        page.get_by_label("Max tokens").fill("8")
        expect(page.get_by_role("alert")).to_be_hidden()
        reply = send(page, message)
        # As on plain http, where the clipboard API is missing.
        page.evaluate("navigator.clipboard.writeText = undefined")
        command = copied_curl(page, reply)
        chunks = run_curl(command, VERIROW_API_KEY=key)
    assert key not in command
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    assert str(chunks[0]["seed"]) == figure(reply, "Seed")
    assert shown_percents(reply) == [percent(entry["logprob"]) for entry in entries_of(chunks)]


def test_a_model_without_a_template_scores_and_continues(page: Page, tmp_path: Path) -> None:
    folder = shutil.copytree(TINY_MODEL, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with serving(str(folder)) as url:
        visit(page, url)
        expect(page.get_by_role("radio", name="Chat")).to_be_disabled()
        expect(page.get_by_text("no chat template")).to_be_visible()
        send(page, "the cat").locator(".token").last.click()
        page.locator("#alternatives [aria-current=true]").click()
        assert continued(page, 2).locator(".content").text_content().startswith("the cat")


def luminance(colour: str) -> float:
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_bands_are_readable_and_ordered_by_lightness(page: Page, url: str, scheme: Any) -> None:
    page.emulate_media(color_scheme=scheme)
    visit(page, url)
    colours = "nodes => nodes.map(node => getComputedStyle(node).backgroundColor)"
    fills = [luminance(colour) for colour in page.locator("body, #legend li").evaluate_all(colours)]
    text = luminance(page.evaluate("getComputedStyle(document.body).color"))
    assert len(set(fills)) == 6
    assert fills == sorted(fills, reverse=scheme == "light")
    assert all((max(fill, text) + 0.05) / (min(fill, text) + 0.05) >= 4.5 for fill in fills)


def test_a_narrow_screen_holds_everything(page: Page, url: str) -> None:
    visit(page, url)
    page.set_viewport_size({"width": 340, "height": 640})
    score(page, "x" * 120).locator(".token").last.click()
    box = page.get_by_role("dialog").bounding_box()
    assert 0 <= box["x"] <= 340 - box["width"] and 0 <= box["y"] <= 640 - box["height"]
    assert page.locator("html, #scroller").evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Temperature")).to_be_visible()


def test_the_menu_switches_among_adapters(page: Page, tmp_path: Path) -> None:
    width = json.loads((TINY_MODEL / "config.json").read_text("utf-8"))["hidden_size"]
    random = numpy.random.default_rng(0)
    shapes = {"A": (2, width), "B": (width, 2)}
    tensors = {
        f"model.layers.0.self_attn.o_proj.lora_{side}.weight": random.normal(0, 0.3, shape).astype("float32")
        for side, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    with serving(str(TINY_MODEL), "--updates-from", str(tmp_path)) as url:
        visit(page, url)
        menu = page.get_by_label("Adapter")
        expect(menu).to_be_hidden()
        plain = score(page, "a cat sat").inner_text()
        httpx.post(f"{url}/load_lora_adapter", json={"lora_name": MARKUP, "lora_path": str(tmp_path)})
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(menu.locator("option")).to_have_text(["No adapter", MARKUP])
        menu.select_option(MARKUP)
        with page.expect_response("**/v1/completions") as response:
            adapted = send(page, "a cat sat").inner_text()
        assert response.value.json()["model"] == MARKUP and adapted != plain
        menu.select_option("")
        assert send(page, "a cat sat").inner_text() == plain
