"""The page at `/`, in Debian's Chromium."""

import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest
from conftest import serving
from page_harness import (
    MARKUP,
    QUESTION,
    SEED,
    TINY_MODEL,
    answer_with,
    chat_chunk,
    continued,
    figure,
    finished_reply,
    holding,
    page,
    percent,
    pick,
    post,
    score,
    send,
    shown_percents,
    tab,
    visit,
)
from playwright.sync_api import Locator, Page, expect

# pytest finds these fixtures by their names in this module.
__all__ = ["page", "tab"]


def tab_to(page: Page, selector: str, key: str) -> None:
    for _ in range(30):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"{key} doesn't reach {selector}")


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


def history_sent_with(page: Page, message: str) -> list[str]:
    with page.expect_request("**/v1/chat/completions") as request:
        send(page, message)
    return [sent["content"] for sent in request.value.post_data_json["messages"]]


def copied_curl(page: Page, reply: Locator) -> str:
    reply.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def run_curl(command: str, **variables: str) -> list[Any]:
    output = subprocess.check_output(["sh", "-c", command], env=os.environ | variables, text=True, timeout=60)
    return [json.loads(line.removeprefix("data: ")) for line in output.split("\n") if line.startswith("data: {")]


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
    assert history_sent_with(page, "Another.") == [QUESTION, first_answer, "Another."]

    page.locator(".token").first.click()
    page.locator("#alternatives button").nth(1).click()
    continued(page, 2)
    expect(page.locator(".message")).to_have_text([QUESTION])
    page.get_by_label("Previous version").click()
    expect(page.locator(".message")).to_have_text([QUESTION, "Another."])


def test_the_servers_flags_change_nothing_that_is_shown_or_sent(page: Page) -> None:
    def observe(*flags: str, port: int = 0) -> list[object]:
        with serving(str(TINY_MODEL), *flags, port=port) as url:
            visit(page, url, temperature=0.5, top_k=3)
            reply = send(page, QUESTION)
            seen = [reply.locator(".content").text_content(), shown_percents(reply), history_sent_with(page, "More.")]
            # A completion's alternatives have no ids, so this pick uses every kind of request to that route.
            pick(page, score(page, "a cat sat").locator(".token").last, 1)
            reply = continued(page, 2)
            return [*seen, reply.locator(".content").text_content(), shown_percents(reply)]

    flags = ["--logprobs-mode", "processed", "--return-tokens-as-token-ids", "--return-sampling-mask"]
    flags += ["--max-logprobs", "1", "--enable-force-include-usage"]
    plain = observe()
    assert observe(*flags, port=urlsplit(page.url).port) == plain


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
    assert kept.count() == int(figure(reply, "Drafts accepted").split()[0]) > 0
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
    page.locator("#input").fill("first")
    with holding(page, "/v1/chat/completions") as waiting:
        page.keyboard.press("Enter")
    page.keyboard.type("sec")
    if ending == "stop":
        page.locator("#send").click()
    else:
        waiting[0].fulfill(content_type="text/event-stream", body=": keep-alive\n\n")
    expect(page.locator("#input")).to_have_value("first\n\nsec")
    page.locator("#input").focus()
    page.keyboard.type("ond")
    expect(page.locator("#input")).to_have_value("first\n\nsecond")


def test_switching_versions_before_the_first_token_leaves_no_turn_behind(page: Page, url: str) -> None:
    visit(page, url, max_tokens=2)
    pick(page, send(page, QUESTION).locator(".token").first, 1)
    answer = continued(page, 2).locator(".content").text_content()
    page.locator("#input").fill("Unanswered.")
    with holding(page, "/v1/chat/completions"):
        page.keyboard.press("Enter")
    page.get_by_label("Previous version").click()
    expect(page.locator("#input")).to_have_value("Unanswered.")
    page.get_by_label("Next version").click()
    assert history_sent_with(page, "More.") == [QUESTION, answer, "More."]
    expect(page.locator(".message")).to_have_text([QUESTION, "More."])


@pytest.mark.parametrize(
    "tokens",
    [[("other", "<think>"), ("reasoning_content", "Hm")], [("other", "<|im_end|>")], [("content", "\n")]],
    ids=["reasoning", "end token", "white space"],
)
def test_a_reply_without_an_answer_is_left_out_of_the_history(page: Page, url: str, tokens: list[Any]) -> None:
    visit(page, url)
    answer_with(page, "/v1/chat/completions", chat_chunk(*tokens))
    send(page, "Unanswered.")
    answer_with(page, "/v1/chat/completions", chat_chunk(("content", "Red.")))
    assert history_sent_with(page, QUESTION) == [QUESTION]
    assert history_sent_with(page, "More.") == [QUESTION, "Red.", "More."]
    assert [note.is_visible() for note in page.locator(".left-out").all()] == [True, False, False]


def test_a_reply_that_the_server_aborted_does_not_look_complete(page: Page, url: str) -> None:
    visit(page, url)
    answer_with(page, "/v1/chat/completions", chat_chunk(("content", "Re"), finish_reason="abort"))
    reply = send(page, QUESTION)
    assert reply.locator(".content").text_content() == "Re"
    assert reply.locator(".ending").text_content() == "Cut off by an error"
    expect(page.get_by_role("alert")).to_contain_text("aborted")


def check_typing_goes_on(page: Page, typed: str) -> None:
    page.keyboard.type(" more")
    assert page.locator("#input").input_value() == f"{typed} more"


def test_a_pick_leaves_the_focus_with_a_user_who_has_begun_to_type(page: Page, url: str) -> None:
    visit(page, url, max_tokens=2)
    reply = send(page, QUESTION)
    with holding(page, "/v1/completions") as held:
        pick(page, reply.locator(".token").first, 1)
    page.locator("#input").fill("some")
    held[0].continue_()
    continued(page, 2)
    check_typing_goes_on(page, "some")


@pytest.mark.parametrize("occasion", ["load", "message"])
def test_a_refused_key_leaves_the_focus_in_the_message(page: Page, occasion: str) -> None:
    with serving(str(TINY_MODEL), "--api-key", "sk-page-test") as url:
        if occasion == "load":
            with holding(page, "/v1/models") as held:
                page.goto(url)
            page.locator("#input").fill("some")
            held[0].continue_()
        else:
            page.goto(url)
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.insert_text("sk-wrong")
            page.locator("#input").fill("some")
            page.keyboard.press("Enter")
            expect(page.locator("#input")).to_have_value("some")
        expect(page.get_by_role("alert")).to_contain_text("Enter an API key")
        check_typing_goes_on(page, "some")


def test_a_bad_setting_is_named_and_leaves_the_focus_in_the_message(page: Page, url: str) -> None:
    visit(page, url, temperature=3)
    page.locator("#input").fill("some")
    page.keyboard.press("Enter")
    check_typing_goes_on(page, "some")
    expect(page.get_by_role("alert")).to_contain_text("Temperature: ")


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
