"""The page names the model and the adapter behind each reply, and never mixes two of them in one."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import numpy
import pytest
import safetensors.numpy
from conftest import serving
from page_harness import (
    MARKUP,
    QUESTION,
    TINY_MODEL,
    answer_with,
    chat_chunk,
    classify,
    continued,
    figure,
    holding,
    page,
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

TEXT = "a cat sat"
LONG_NAME = "an-organisation/a-fine-tune-with-a-very-long-name_checkpoint_0000012000"


def write_adapter(folder: Path, seed: int) -> None:
    width = json.loads((TINY_MODEL / "config.json").read_text("utf-8"))["hidden_size"]
    random = numpy.random.default_rng(seed)
    shapes = {"A": (2, width), "B": (width, 2)}
    tensors = {
        f"model.layers.0.self_attn.o_proj.lora_{side}.weight": random.normal(0, 0.3, shape).astype("float32")
        for side, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))


def load_adapter(url: str, name: str, folder: Path, seed: int) -> None:
    write_adapter(folder, seed)
    post(url, "/load_lora_adapter", lora_name=name, lora_path=str(folder))


def retrained_copy(folder: Path) -> str:
    """Copies the tiny model, and swaps the halves of its embedding."""
    weights = shutil.copytree(TINY_MODEL, folder) / "model.safetensors"
    content = weights.read_bytes()
    embedding = dict(safetensors.deserialize(content))["model.embed_tokens.weight"]["data"]
    half = len(embedding) // 2
    weights.write_bytes(content.replace(embedding, embedding[half:] + embedding[:half]))
    return str(folder)


def fingerprint(url: str, **fields: str) -> str:
    return post(url, "/v1/completions", prompt=TEXT, max_tokens=1, **fields)["system_fingerprint"]


def origin(reply: Locator) -> list[str]:
    return reply.locator(".origin dd").all_inner_texts()


def check_pick_is_refused(page: Page, reply: Locator, reason: str) -> None:
    shown = reply.inner_text()
    pick(page, reply.locator(".token").last, 1)
    # The button says Stop from the click until the pick has succeeded or failed.
    expect(page.locator("#send")).not_to_have_text("Stop")
    assert reason in page.locator("#error").text_content()
    assert page.locator(".reply:visible").last.inner_text() == shown


def test_the_menu_switches_among_adapters(page: Page, tmp_path: Path) -> None:
    with serving(str(TINY_MODEL), "--updates-from", str(tmp_path)) as url:
        visit(page, url)
        menu = page.get_by_label("Adapter")
        expect(menu).to_be_hidden()
        reply = score(page, TEXT)
        plain = reply.inner_text()
        plain_percents = shown_percents(reply)
        load_adapter(url, MARKUP, tmp_path, seed=0)
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(menu.locator("option")).to_have_text(["No adapter", MARKUP])
        menu.select_option(MARKUP)
        with page.expect_response("**/v1/completions") as response:
            adapted = shown_percents(send(page, TEXT))
        assert response.value.json()["model"] == MARKUP and adapted != plain_percents
        menu.select_option("")
        assert send(page, TEXT).inner_text() == plain


def test_replies_scores_and_continuations_name_what_made_them(page: Page, tmp_path: Path) -> None:
    write_adapter(tmp_path, seed=0)
    with serving(str(TINY_MODEL), "--served-model-name", "base", "--lora-modules", f"tuned={tmp_path}") as url:
        plain = ["base", fingerprint(url)]
        adapted = ["base", "tuned", fingerprint(url, model="tuned")]
        visit(page, url)
        assert origin(send(page, QUESTION)) == plain
        page.get_by_label("Adapter").select_option("tuned")
        assert origin(send(page, QUESTION)) == adapted
        reply = score(page, TEXT)
        assert origin(reply) == adapted
        page.get_by_label("Adapter").select_option("")
        pick(page, reply.locator(".token").last, 1)
        assert origin(continued(page, 2)) == adapted
        assert origin(classify(page, TEXT, "yes", "no")) == plain
        page.get_by_label("Adapter").select_option("tuned")
        assert origin(classify(page, TEXT, "yes", "no")) == adapted


def test_a_pick_is_refused_once_its_adapter_is_replaced(page: Page, tmp_path: Path) -> None:
    with serving(str(TINY_MODEL), "--updates-from", str(tmp_path)) as url:
        load_adapter(url, "tuned", tmp_path, seed=0)
        visit(page, url)
        page.get_by_label("Adapter").select_option("tuned")
        reply = send(page, QUESTION)
        load_adapter(url, "tuned", tmp_path, seed=1)
        check_pick_is_refused(page, reply, "The adapter tuned or its model has changed")


def test_a_pick_is_refused_once_the_weights_are_updated(page: Page, tmp_path: Path) -> None:
    with serving(str(TINY_MODEL), "--served-model-name", "base", "--updates-from", str(tmp_path)) as url:
        visit(page, url)
        reply = score(page, TEXT)
        post(url, "/update_weights", weight_dir=retrained_copy(tmp_path / "step_1"))
        check_pick_is_refused(page, reply, "The model base has changed")


def test_a_continuation_ends_at_its_pick_if_the_weights_change_after_it(page: Page, tmp_path: Path) -> None:
    with serving(str(TINY_MODEL), "--updates-from", str(tmp_path)) as url:
        visit(page, url)
        reply = send(page, QUESTION)
        with holding(page, "/v1/completions") as forcing:
            pick(page, reply.locator(".token").nth(1), 1)
        with holding(page, "/v1/completions") as streaming:
            forcing[0].continue_()
        post(url, "/update_weights", weight_dir=retrained_copy(tmp_path / "step_1"))
        streaming[0].continue_()
        assert figure(continued(page, 2), "Tokens") == "2"
        expect(page.get_by_role("alert")).to_contain_text("has changed")


def test_the_page_follows_a_restart_and_continues_only_with_the_same_model(page: Page, tmp_path: Path) -> None:
    other = retrained_copy(tmp_path / "other")
    (Path(other) / "chat_template.jinja").unlink()
    with serving(str(TINY_MODEL), "--served-model-name", "first") as url:
        visit(page, url)
        reply = score(page, TEXT)
    port = urlsplit(url).port
    with serving(other, "--served-model-name", "second", port=port):
        check_pick_is_refused(page, reply, "from first, but the server now has second")
        expect(page.locator("#model")).to_contain_text("second")
        expect(page.get_by_role("radio", name="Chat")).to_be_disabled()
    with serving(other, "--served-model-name", "first", port=port):
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(page.locator("#model")).to_contain_text("first")
        check_pick_is_refused(page, reply, "The model first has changed")
    with serving(str(TINY_MODEL), "--served-model-name", "first", port=port):
        pick(page, reply.locator(".token").last, 1)
        continued(page, 2)
        expect(page.get_by_role("radio", name="Chat")).to_be_enabled()


def spans(*fingerprints: str) -> dict[str, object]:
    """Returns the fields of a last chunk in which each of these weights decided one token."""
    versions = [{"version": name, "start": index, "end": index + 1} for index, name in enumerate(fingerprints)]
    return {"weight_versions": versions, "system_fingerprints": fingerprints, "finish_reason": "stop"}


@pytest.mark.parametrize(
    "chunks",
    [
        [chat_chunk(("content", "One")), chat_chunk(("content", " two"), fingerprint="second")],
        [
            chat_chunk(("content", "One"), ("content", " two"), ("content", " three")),
            chat_chunk(**spans("first", "second", "first")),
        ],
    ],
    ids=["between chunks", "within a chunk"],
)
def test_a_reply_is_cut_where_the_weights_change(page: Page, url: str, chunks: list[object]) -> None:
    visit(page, url)
    answer_with(page, "/v1/chat/completions", *chunks)
    reply = send(page, QUESTION)
    assert reply.locator(".content").text_content() == "One"
    assert [figure(reply, name) for name in ("Tokens", "Logprob", "Fingerprint")] == ["1", "-1.000", "first"]
    expect(page.get_by_role("alert")).to_contain_text("has changed")


def test_a_narrow_screen_holds_long_names(page: Page, tmp_path: Path) -> None:
    write_adapter(tmp_path, seed=0)
    flags = ["--served-model-name", f"{LONG_NAME}-base", "--lora-modules", f"{LONG_NAME}={tmp_path}"]
    with serving(str(TINY_MODEL), *flags) as url:
        visit(page, url)
        page.set_viewport_size({"width": 320, "height": 640})
        page.get_by_label("Adapter").select_option(LONG_NAME)
        score(page, TEXT)
    boxes = page.locator("html, header, #scroller")
    assert boxes.evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")
    assert all(page.locator(name).bounding_box()["width"] >= 100 for name in ("#model", "#adapter"))
