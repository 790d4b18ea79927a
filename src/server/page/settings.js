// The settings panel. An empty field is left out of a request, so the model's default applies.

import { byId } from "./dom.js";

const SAMPLING_FIELDS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"];

const form = byId("fields");
const fields = form.elements;
const toggle = byId("toggle-settings");
const showPanel = (shown) => toggle.setAttribute("aria-expanded", shown);

toggle.addEventListener("click", () => showPanel(toggle.getAttribute("aria-expanded") === "false"));
form.addEventListener("submit", (event) => event.preventDefault());

export const apiKey = () => fields.key.value.trim();
export const systemMessage = () => fields.system.value;
export const alternativeCount = () => fields.alternatives.valueAsNumber;
export const onKeyChange = (listener) => fields.key.addEventListener("change", listener);

export function sampling() {
  const given = SAMPLING_FIELDS.filter((name) => fields[name].value !== "");
  const values = Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber]));
  // BigInt drops leading zeros, which JSON forbids.
  return fields.seed.value ? { ...values, seed: String(BigInt(fields.seed.value)) } : values;
}

export function setSeed(seed) {
  fields.seed.value = seed;
}

/**
 * Returns an error that names the first bad field, if there is one, and opens the panel. The browser's own report would
 * move the focus to that field, and whatever the user types next with it.
 */
export function checkSettings() {
  const field = form.querySelector("input:invalid");
  if (!field) return undefined;
  showPanel(true);
  return new Error(`${field.labels[0].textContent.trim()}: ${field.validationMessage}`);
}

export function askForKey() {
  showPanel(true);
  // The server may answer while the user types elsewhere, and that text must not land in the key.
  if (document.activeElement === document.body) fields.key.focus();
}
