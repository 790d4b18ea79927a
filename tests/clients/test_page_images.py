"""The page's images, against the chat route on a tiny vision checkpoint."""

import base64
from pathlib import Path

from conftest import FIXTURES, serving
from page_harness import MARKUP, QUESTION, continued, page, percent, pick, post, send, shown_percents, tab, visit
from playwright.sync_api import Page, expect

# pytest finds these fixtures by their names in this module.
__all__ = ["page", "tab"]

WIDE = FIXTURES / "images" / "photo-wide.jpg"
SQUARE = FIXTURES / "images" / "photo-square.png"
# A script can't put a file on the clipboard or drag one in, so it makes the event that the browser would.
TRANSFER = """(target, [kind, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def transfer(page: Page, kind: str, name: str, file: Path) -> None:
    page.locator("#input").evaluate(TRANSFER, [kind, name, list(file.read_bytes())])


def api_percents(url: str, *files: Path) -> list[str]:
    urls = [f"data:;base64,{base64.b64encode(file.read_bytes()).decode()}" for file in files]
    parts = [*({"type": "image_url", "image_url": {"url": each}} for each in urls), {"type": "text", "text": QUESTION}]
    fields = {"temperature": 0, "max_tokens": 8, "logprobs": True}
    [choice] = post(url, "/v1/chat/completions", messages=[{"role": "user", "content": parts}], **fields)["choices"]
    entries = [entry for channel in choice["logprobs"].values() for entry in channel or []]
    return [percent(entry["logprob"]) for entry in sorted(entries, key=lambda entry: entry["position"])]


def test_attached_pasted_and_dropped_images_reach_the_model(page: Page) -> None:
    with serving(str(FIXTURES / "vision" / "mistral3"), "--threads", "1") as url:
        visit(page, url, temperature=0)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach image").press("Enter")
        chooser.value.set_files(WIDE)
        transfer(page, "drop", "unwanted.png", SQUARE)
        page.get_by_role("button", name="Remove unwanted.png").press("Enter")
        transfer(page, "paste", MARKUP, SQUARE)

        reply = send(page, QUESTION)
        expected = api_percents(url, WIDE, SQUARE)
        assert shown_percents(reply) == expected != api_percents(url, SQUARE, SQUARE)
        shown = page.locator("img").evaluate_all("images => images.map(image => [image.alt, image.naturalWidth > 0])")
        assert shown == [[WIDE.name, True], [MARKUP, True]]

        # A greedy reply that continues from its own token stays the same only if the images go along.
        pick(page, reply.locator(".token").nth(1), 0)
        assert shown_percents(continued(page, 2))[: len(expected)] == expected

        with page.expect_request("**/v1/chat/completions") as later:
            send(page, "And now?")
        first_message = later.value.post_data_json["messages"][0]
        assert [part["type"] for part in first_message["content"]] == ["image_url", "image_url", "text"]

        # The browser logs a status of 400 as an error, so this refusal comes in a stream.
        refusal = 'data: {"error": {"message": "The image is damaged."}}\n\n'
        page.route("**/v1/chat/completions", lambda route: route.fulfill(body=refusal))
        transfer(page, "paste", "alone.png", SQUARE)
        page.locator("#input").press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The image is damaged.")
        expect(page.get_by_role("button", name="Remove alone.png")).to_be_visible()
