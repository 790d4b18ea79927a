// The parts that the footers of a reply and of a classification share.

import { curlCommand } from "./client.js";
import { announce, button, copy, element } from "./dom.js";

const COPY_LABEL = "Copy as curl";

/** Returns the rows of a description list, without those that have no value. */
export function descriptions(values) {
  const row = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return Object.entries(values).filter(([, value]) => value).map(row);
}

export function originDescriptions({ model, adapter, fingerprint } = {}) {
  return descriptions({ Model: model, Adapter: adapter, Fingerprint: fingerprint });
}

/** Returns a button that copies a request. It asks for the request at each click, since a stream adds its seed. */
export function curlButton(currentRequest) {
  const copyCurl = async () => {
    const outcome = (await copy(curlCommand(currentRequest()))) ? "Copied" : "The browser refused to copy";
    made.textContent = outcome;
    announce(outcome);
    setTimeout(() => (made.textContent = COPY_LABEL), 1500);
  };
  const made = button({ class: "quiet" }, copyCurl, COPY_LABEL);
  return made;
}
