"""A tab in Debian's Chromium, and the steps that the page's tests share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import pytest
from conftest import FIXTURES
from playwright.sync_api import Locator, Page, Route, expect, sync_playwright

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
    assert [error for error in errors if "status of 401" not in error] == [], errors
    assert [address for address in addresses if not address.startswith(tab.url)] == [], addresses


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


def classify(page: Page, text: str, *labels: str) -> Locator:
    page.get_by_role("radio", name="Classify").check()
    page.locator("#labels").fill("\n".join(labels))
    return send(page, text)


def continued(page: Page, version: int) -> Locator:
    expect(page.locator(".versions")).to_contain_text(f"Version {version} of")
    return finished_reply(page)


def pick(page: Page, token: Locator, row: int) -> None:
    token.click()
    page.locator("#alternatives button").nth(row).click()


@contextmanager
def holding(page: Page, path: str) -> Iterator[list[Route]]:
    """Holds back the first request to `path` that the block causes. After the block, the list has its route."""
    held: list[Route] = []
    page.route(f"**{path}", lambda route: held.append(route), times=1)
    with page.expect_request(f"**{path}"):
        yield held
    # The route's handler may run after the request's event.
    while not held:
        page.wait_for_timeout(10)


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


def answer_with(page: Page, path: str, *events: object) -> None:
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route(f"**{path}", lambda route: route.fulfill(content_type="text/event-stream", body=body))


def chat_chunk(*tokens: tuple[str, str], fingerprint: str = "first", **choice: object) -> dict[str, Any]:
    lists: dict[str, list[Any]] = {"content": [], "reasoning_content": [], "other": []}
    for position, (channel, text) in enumerate(tokens):
        own = {"token": text, "token_id": 100 + position, "logprob": -1.0, "bytes": list(text.encode())}
        lists[channel].append(own | {"position": position, "top_logprobs": [own]})
    return {"model": "mock", "system_fingerprint": fingerprint, "choices": [{"logprobs": lists, **choice}]}
