// A conversation as a list of turns. Continuing from an alternative gives a turn another version of its reply, and
// loses nothing.

import { button, element } from "./dom.js";
import { messageContent, thumbnail } from "./images.js";
import { contentOf, hasAnswer } from "./tokens.js";

const LEFT_OUT = "This reply has no answer, so later messages are sent without this turn.";

export class Thread {
  /** Each turn is `{message, versions, shown, node}`. Only a chat turn has a message, `{text, images}`. */
  #turns = [];
  /** Maps each version that isn't shown to the chat turns that followed it. */
  #setAside = new WeakMap();
  #list;
  #onSwitch;

  constructor(section, onSwitch) {
    this.#list = section.querySelector(".turns");
    this.#onSwitch = onSwitch;
  }

  /** Returns the history. A turn with no answer is left out whole, since many templates need alternating roles. */
  messages() {
    const answered = this.#turns.filter(({ shown }) => hasAnswer(shown.tokens));
    return answered.flatMap(({ message, shown }) => [
      { role: "user", content: messageContent(message) },
      { role: "assistant", content: contentOf(shown.tokens) },
    ]);
  }

  addTurn(message, reply) {
    const node = element("article", { class: "turn" }, reply.node);
    if (message !== undefined) {
      const { text, images } = message;
      const bubble = element("p", { class: "message" }, text);
      if (images.length) bubble.prepend(element("span", { class: "images" }, ...images.map(thumbnail)));
      node.prepend(bubble);
      node.append(element("p", { class: "left-out" }, LEFT_OUT));
    }
    this.#turns.push({ message, versions: [reply], shown: reply, node });
    this.#list.append(node);
  }

  addVersion(source, reply) {
    const turn = this.#turnOf(source);
    turn.versions.push(reply);
    this.#show(turn, reply);
  }

  removeTurn(reply) {
    const turn = this.#turnOf(reply);
    turn?.node.remove();
    this.#turns = this.#turns.filter((other) => other !== turn);
  }

  clear() {
    this.#turns = [];
    this.#list.replaceChildren();
  }

  #turnOf(reply) {
    return this.#turns.find((turn) => turn.versions.includes(reply));
  }

  #show(turn, reply) {
    if (turn.message !== undefined) {
      const later = this.#turns.splice(this.#turns.indexOf(turn) + 1);
      // A turn that still waits for its first token has just been stopped, and its message goes back into the box.
      this.#setAside.set(turn.shown, later.filter(({ shown }) => shown.tokens.length));
      later.forEach(({ node }) => node.remove());
      const restored = this.#setAside.get(reply) ?? [];
      this.#turns.push(...restored);
      this.#list.append(...restored.map(({ node }) => node));
    }
    turn.shown.node.replaceWith(reply.node);
    turn.shown = reply;
    reply.footer.querySelector(".versions")?.remove();
    reply.footer.append(this.#versionPicker(turn));
  }

  #versionPicker(turn) {
    const index = turn.versions.indexOf(turn.shown);
    const step = (name, mark, by) => {
      const go = () => {
        this.#onSwitch();
        this.#show(turn, turn.versions.at((index + by) % turn.versions.length));
        turn.node.querySelector(`.versions [aria-label="${name}"]`).focus();
      };
      return button({ class: "quiet", "aria-label": name }, go, mark);
    };
    const place = `Version ${index + 1} of ${turn.versions.length}`;
    const steps = [step("Previous version", "←", -1), place, step("Next version", "→", 1)];
    return element("div", { class: "versions" }, ...steps);
  }
}
