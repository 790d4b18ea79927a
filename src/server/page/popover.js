// The alternatives of the token under the pointer or in focus, and the keys that move among tokens and alternatives.

import { button, byId, element } from "./dom.js";
import { percent, visible } from "./format.js";
import { placeOf } from "./reply.js";

// The delay is long enough for the pointer to cross a neighbouring token on its way to the list.
const HOVER_DELAY_MS = 120;
const MARGIN_PX = 8;

const popover = byId("alternatives");
const scroller = byId("scroller");
let anchor;
let hoverTimer;
let onPick;

export const popoverIsOpen = () => Boolean(anchor);

export function closePopover() {
  clearTimeout(hoverTimer);
  if (popover.contains(document.activeElement)) anchor.focus({ preventScroll: true });
  anchor?.removeAttribute("aria-expanded");
  anchor = undefined;
  popover.hidden = true;
}

function row(place, alternative) {
  const { label, logprob, chosen = false } = alternative;
  const bar = element("span", { class: "bar" });
  bar.style.setProperty("--share", `${(100 * Math.exp(logprob)).toFixed(1)}%`);
  const pick = () => {
    closePopover();
    onPick(place, alternative);
  };
  return button(
    { tabindex: -1, "aria-current": chosen, title: `Logprob ${logprob}` },
    pick,
    element("span", { class: "label" }, visible(label)),
    bar,
    element("span", { class: "probability" }, percent(logprob)),
    element("span", { class: "logprob" }, logprob.toFixed(3)),
  );
}

function position() {
  // A token that wraps has a box on each line.
  const [token] = [...anchor.getClientRects()].sort((a, b) => b.width - a.width);
  const view = scroller.getBoundingClientRect();
  if (!token || token.bottom < view.top || token.top > view.bottom) return closePopover();
  const [above, below] = [token.top - MARGIN_PX, innerHeight - token.bottom - MARGIN_PX];
  const goesBelow = popover.scrollHeight <= below || below >= above;
  popover.style.setProperty("max-height", `${goesBelow ? below : above}px`);
  const left = Math.min(token.left - MARGIN_PX, view.right - popover.offsetWidth - MARGIN_PX);
  popover.style.setProperty("left", `${Math.max(left, MARGIN_PX)}px`);
  popover.style.setProperty("top", `${goesBelow ? token.bottom + 3 : token.top - popover.offsetHeight - 3}px`);
}

function open(node) {
  clearTimeout(hoverTimer);
  if (node === anchor) return;
  closePopover();
  const place = placeOf(node);
  const { id, alternatives, kept } = place.reply.tokens[place.index];
  const about = element("p", {}, `Position ${place.index} · id ${id}${kept ? " · kept draft" : ""}`);
  const columns = ["Continue from", "Probability", "Logprob"].map((name) => element("span", {}, name));
  const list = alternatives.length
    ? [element("p", { class: "columns" }, ...columns), ...alternatives.map((other) => row(place, other))]
    : [element("p", {}, "Nothing predicts the first token.")];
  popover.replaceChildren(...list, about);
  popover.hidden = false;
  anchor = node;
  node.setAttribute("aria-expanded", true);
  position();
}

function onPointerMove({ target, pointerType }) {
  if (pointerType === "touch") return;
  clearTimeout(hoverTimer);
  if (target === anchor || popover.contains(target)) return;
  const node = target.closest(".token");
  const holdsFocus = anchor === document.activeElement || popover.contains(document.activeElement);
  if (node) hoverTimer = setTimeout(() => node.isConnected && open(node), HOVER_DELAY_MS);
  else if (anchor && !holdsFocus) hoverTimer = setTimeout(closePopover, HOVER_DELAY_MS);
}

function onTokenKey(event) {
  const { reply, index } = placeOf(event.target);
  const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: reply.nodes.length - 1 }[event.key];
  if (next !== undefined) {
    reply.nodes[next]?.focus();
  } else if (["ArrowDown", "ArrowUp", "Enter", " "].includes(event.key)) {
    event.target.scrollIntoView({ block: "nearest" });
    open(event.target);
    [...popover.querySelectorAll("button")].at(event.key === "ArrowUp" ? -1 : 0)?.focus();
  } else {
    return;
  }
  event.preventDefault();
}

function onAlternativeKey(event) {
  // Tab goes on from the token, not from the end of the page.
  if (event.key === "Tab") return closePopover();
  const rows = [...popover.querySelectorAll("button")];
  const index = rows.indexOf(event.target);
  const next = { ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: -1 }[event.key];
  if (next === undefined) return;
  rows.at(next % rows.length).focus();
  event.preventDefault();
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") closePopover();
  else if (placeOf(event.target)) onTokenKey(event);
  else if (popover.contains(event.target)) onAlternativeKey(event);
}

function onFocus({ target }) {
  if (placeOf(target)) {
    placeOf(target).reply.setTabStop(target);
    // The popover opens only beside a token that is in view.
    if (target !== anchor) target.scrollIntoView({ block: "nearest" });
    open(target);
  } else if (!popover.contains(target)) {
    closePopover();
  }
}

function onClick({ target }) {
  const node = target.closest(".token");
  if (node) open(node);
  else if (!popover.contains(target)) closePopover();
}

/** Starts watching tokens. `listener` gets a token's `{reply, index}` and the alternative that was picked for it. */
export function watchTokens(listener) {
  onPick = listener;
  document.addEventListener("pointermove", onPointerMove);
  document.addEventListener("keydown", onKey);
  document.addEventListener("focusin", onFocus);
  document.addEventListener("click", onClick);
  scroller.addEventListener("scroll", () => anchor && position());
  addEventListener("resize", () => anchor && position());
}
