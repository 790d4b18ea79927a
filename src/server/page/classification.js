// One classified text: a bar for each label, the labels' total probability and the request behind them.

import { element } from "./dom.js";
import { curlButton, descriptions, originDescriptions } from "./footer.js";
import { percent, visible } from "./format.js";
import { spell } from "./generate.js";

/** Below this total, the model would more likely write something else than any of the labels. */
const LOW_TOTAL = 0.5;
const LOW_TOTAL_HINT =
  "The model would most likely answer with none of these labels, and the bars only compare them with each other. " +
  "Try another instruction, or other spellings of the labels.";

const share = (probability) => percent(Math.log(probability));

function bar({ name, probability }) {
  const values = { "aria-valuemax": 1, "aria-valuenow": probability, "aria-valuetext": share(probability) };
  const node = element("div", { class: "bar", role: "meter", "aria-label": name, "aria-valuemin": 0, ...values });
  node.style.setProperty("--share", `${100 * probability}%`);
  return node;
}

/** Returns a label's table of tokens. The reply has only their ids, so their texts are fetched when it is opened. */
function tokenDetails({ name, logprob, token_ids: ids, token_logprobs: logprobs }, origin) {
  const heading = (title) => element("th", { scope: "col" }, title);
  const cell = (text) => element("td", {}, text);
  const texts = ids.map(() => cell(""));
  const rows = ids.map((id, index) => element("tr", {}, texts[index], cell(id), cell(logprobs[index].toFixed(3))));
  const head = element("thead", {}, element("tr", {}, ...["Token", "Id", "Logprob"].map(heading)));
  const table = element("table", {}, head, element("tbody", {}, ...rows));
  const summary = element("summary", { "aria-label": `Tokens of ${name}` }, "Tokens");
  const total = element("p", { class: "logprob" }, `Logprob of the label: ${logprob.toFixed(3)}`);
  const problem = element("p");
  const details = element("details", {}, summary, table, total, problem);
  details.addEventListener("toggle", async () => {
    if (!details.open || texts[0].textContent) return;
    problem.textContent = "";
    try {
      const labels = await spell(ids, origin);
      labels.forEach((label, index) => (texts[index].textContent = visible(label)));
    } catch (error) {
      problem.textContent = `The tokens' texts are missing. ${error.message}`;
    }
  });
  return details;
}

function labelRow(label, isBest, origin) {
  const name = element("span", { class: "name" }, label.name);
  const number = element("span", { class: "share" }, share(label.probability));
  // The bar already gives a screen reader the name and the number.
  const caption = element("div", { class: "caption", "aria-hidden": true }, name, number);
  return element("li", isBest ? { class: "best" } : {}, caption, bar(label), tokenDetails(label, origin));
}

export class Classification {
  isEmpty = true;
  /** What a screen reader says when the result arrives. */
  announcement = "";
  node = element("div", { class: "reply classification", "aria-busy": true });

  constructor(text) {
    this.node.append(element("p", { class: "message" }, text));
  }

  /** Each of `labels` is an entry of the server's `data`, with the label's `name` added. */
  show({ labels, totalProbability, origin, request }) {
    const best = labels.reduce((first, second) => (second.probability > first.probability ? second : first));
    const rows = labels.map((label) => labelRow(label, label.probability === best.probability, origin));
    this.node.append(element("ul", { class: "labels" }, ...rows));
    this.announcement = `${best.name}, ${share(best.probability)}.`;
    if (totalProbability < LOW_TOTAL) {
      this.node.append(element("p", { class: "low-total" }, LOW_TOTAL_HINT));
      this.announcement += ` ${LOW_TOTAL_HINT}`;
    }
    const total = descriptions({ "Total probability": share(totalProbability) });
    const figures = element("dl", { class: "figures" }, ...total);
    const source = element("dl", { class: "origin" }, ...originDescriptions(origin));
    const actions = element("div", { class: "actions" }, curlButton(() => request));
    this.node.append(element("footer", {}, figures, source, actions));
    this.isEmpty = false;
  }

  finish() {
    this.node.setAttribute("aria-busy", false);
  }
}
