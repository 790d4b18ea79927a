// Reads the Classify mode's fields, and asks the server how likely each label is.

import { chosenAdapter } from "./adapters.js";
import { call } from "./client.js";
import { byId } from "./dom.js";
import { originOf } from "./origin.js";

function readLabels() {
  const lines = byId("labels").value.split("\n");
  const labels = lines.map((line) => line.trim()).filter(Boolean);
  if (labels.length < 2) throw new Error("Enter at least two labels, each on its own line.");
  return labels;
}

function questionFields(text, labels, hasChatTemplate) {
  const parts = [byId("instruction").value.trim(), `Labels:\n${labels.join("\n")}`, `Text:\n${text}`];
  const question = parts.filter(Boolean).join("\n\n");
  if (hasChatTemplate) return { messages: [{ role: "user", content: question }], candidates: labels };
  // The line break ends a label, as the end-of-turn token does in a chat. Otherwise "good" would include "good enough".
  return { prompt: `${question}\n\nLabel:`, candidates: labels.map((label) => ` ${label}\n`) };
}

export async function classify(classification, text, hasChatTemplate, servedModel, signal) {
  const labels = readLabels();
  const adapter = chosenAdapter();
  const body = { model: adapter, ...questionFields(text, labels, hasChatTemplate) };
  const request = { path: "v1/likelihoods", body };
  const response = await call(request, signal);
  classification.show({
    labels: response.data.map((likelihood) => ({ ...likelihood, name: labels[likelihood.index] })),
    totalProbability: response.total_probability,
    origin: originOf(response, adapter, servedModel),
    request,
  });
}
