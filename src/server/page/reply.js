// One version of a reply or of a scored text: its tokens, its figures and the request behind it.

import { announce, button, element } from "./dom.js";
import { curlButton, descriptions, originDescriptions } from "./footer.js";
import { bandOf, percent, visible } from "./format.js";
import { setSeed } from "./settings.js";
import { contentOf, hasAnswer } from "./tokens.js";

const places = new WeakMap();

/** Returns the `{reply, index}` of a token's element. */
export const placeOf = (node) => places.get(node);

function tokenElement({ text, label, channel, logprob, kept, picked }) {
  const name = `${label.trim() || visible(label)}, ${logprob === null ? "not scored" : percent(logprob)}`;
  const attributes = { class: "token", role: "button", tabindex: -1, "aria-haspopup": "dialog", "aria-label": name };
  const node = element("span", attributes);
  if (logprob !== null) node.dataset.band = bandOf(logprob);
  node.classList.toggle("kept", Boolean(kept));
  node.classList.toggle("picked", Boolean(picked));
  if (channel === "other") {
    node.dataset.label = visible(text);
  } else {
    const parts = text.split(/(\n)/).filter(Boolean);
    node.append(...parts.map((part) => (part === "\n" ? element("span", { class: "newline" }, part) : part)));
  }
  return node;
}

export class Reply {
  tokens = [];
  nodes = [];
  /** The ids that come before `tokens`. */
  promptIds;
  /** The images among `promptIds`, as the `content_parts` of a completion. */
  contentParts;
  /** The `{model, adapter, fingerprint}` that made every token. */
  origin;
  request;
  usage;
  firstTokenMs;
  tokensPerSecond;
  ending = "";

  #onGrowth;
  #tabStop;
  #scored = 0;
  #totalLogprob = 0;
  #reasoning = element("div", { class: "tokens reasoning" });
  #content = element("div", { class: "tokens content" });
  #figures = element("dl", { class: "figures" });
  #origin = element("dl", { class: "origin" });
  #ending = element("span", { class: "ending" });
  #copy = curlButton(() => this.request);
  #reuseSeed = button({ class: "quiet" }, () => this.#useSeed(), "Use this seed");
  #actions = element("div", { class: "actions", hidden: "" }, this.#copy, this.#reuseSeed);
  footer = element("footer", {}, this.#figures, this.#origin, this.#actions, this.#ending);
  node = element("div", { class: "reply", "aria-busy": true }, this.#reasoning, this.#content, this.footer);

  constructor(onGrowth) {
    this.#onGrowth = onGrowth;
  }

  get isEmpty() {
    return this.tokens.length === 0;
  }

  /** What a screen reader says when the reply is complete. */
  get announcement() {
    return contentOf(this.tokens);
  }

  add(tokens) {
    for (const token of tokens) {
      const node = tokenElement(token);
      const isMarker = token.channel === "other" && /^<\/?think>$/.test(token.label) && !this.#content.firstChild;
      (token.channel === "reasoning" || isMarker ? this.#reasoning : this.#content).append(node);
      places.set(node, { reply: this, index: this.tokens.length });
      this.tokens.push(token);
      this.nodes.push(node);
      if (token.logprob !== null) this.#scored += 1;
      this.#totalLogprob += token.logprob ?? 0;
    }
    if (!this.#tabStop && this.nodes.length) this.setTabStop(this.nodes[0]);
    this.#showFooter();
    this.#onGrowth(tokens);
  }

  /** Keeps only the first `count` tokens. */
  truncate(count) {
    for (const node of this.nodes.splice(count)) node.remove();
    this.tokens.splice(count);
    const scored = this.tokens.filter(({ logprob }) => logprob !== null);
    this.#scored = scored.length;
    this.#totalLogprob = scored.reduce((sum, { logprob }) => sum + logprob, 0);
    if (this.nodes.length) this.setTabStop(this.nodes[0]);
  }

  finish() {
    this.node.setAttribute("aria-busy", false);
    this.node.classList.toggle("unanswered", !hasAnswer(this.tokens));
    this.#showFooter();
  }

  /** Makes `node` the one token of this reply that Tab stops at. The arrow keys reach the rest. */
  setTabStop(node) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop = node;
    node.tabIndex = 0;
  }

  #draftsKept() {
    const details = this.usage?.completion_tokens_details;
    if (!details) return undefined;
    const kept = details.accepted_prediction_tokens;
    const drafted = kept + details.rejected_prediction_tokens;
    return drafted ? `${kept} of ${drafted} (${Math.round((100 * kept) / drafted)}%)` : "none drafted";
  }

  #showFooter() {
    const perplexity = Math.exp(-this.#totalLogprob / this.#scored);
    const figures = {
      Tokens: String(this.tokens.length),
      Logprob: this.#scored && this.#totalLogprob.toFixed(3),
      Perplexity: this.#scored && (perplexity < 1e6 ? perplexity.toFixed(2) : perplexity.toExponential(2)),
      "First token": this.firstTokenMs && `${Math.round(this.firstTokenMs)} ms`,
      Speed: this.tokensPerSecond && `${this.tokensPerSecond.toFixed(1)} tok/s`,
      "Drafts accepted": this.#draftsKept(),
      Seed: this.request?.body.seed,
    };
    this.#figures.replaceChildren(...descriptions(figures));
    this.#origin.replaceChildren(...originDescriptions(this.origin));
    this.#ending.textContent = this.ending;
    this.#actions.hidden = !this.request;
    this.#reuseSeed.hidden = !figures.Seed;
  }

  #useSeed() {
    setSeed(this.request.body.seed);
    announce("The seed is set.");
  }
}
