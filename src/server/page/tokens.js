// Turns both routes' logprobs into one kind of token: {id, text, label, channel, logprob, alternatives, kept, picked}.
// `text` is what it adds to the reply, and `label` is the token on its own. `channel` is content, reasoning or other.
// An alternative is {id, label, logprob, chosen}; completions don't give its id.

import { entriesOf } from "./client.js";

const CHAT_CHANNELS = { content: "content", reasoning_content: "reasoning", other: "other" };

export const bytesOf = ({ label, text = "" }) => {
  const hex = label.match(/^bytes:((?:\\x[0-9a-f]{2})+)$/)?.[1];
  if (hex) return Uint8Array.from(hex.split("\\x").slice(1), (byte) => parseInt(byte, 16));
  return new TextEncoder().encode(label.startsWith("token_id:") ? text : label);
};

function labelOf(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
  } catch {
    return `bytes:${bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("")}`;
  }
}

function chatToken({ token: text, token_id: id, bytes, logprob, top_logprobs: top }, channel) {
  const alternatives = top.map((other) => ({
    id: other.token_id,
    label: other.token,
    logprob: other.logprob,
    chosen: other.token_id === id,
  }));
  const listed = alternatives.find((other) => other.chosen);
  const label = listed?.label ?? (channel === "other" ? text : labelOf(bytes));
  if (!listed) alternatives.push({ id, label, logprob, chosen: true });
  return { id, text, label, channel, logprob, alternatives };
}

export function chatTokens({ logprobs }) {
  return Object.entries(CHAT_CHANNELS)
    .flatMap(([list, channel]) => (logprobs?.[list] ?? []).map((entry) => ({ entry, channel })))
    .sort((a, b) => a.entry.position - b.entry.position)
    .map(({ entry, channel }) => chatToken(entry, channel));
}

export function completionTokens({ logprobs, text: chunkText }) {
  if (!logprobs) return [];
  const offsets = [...logprobs.text_offset, logprobs.text_offset[0] + [...chunkText].length];
  return logprobs.token_ids.map((id, index) => {
    const text = logprobs.tokens[index];
    const [own, ...others] = entriesOf(logprobs.top_logprobs[index] ?? {});
    const alternatives = others.map(([label, logprob], rankAmongOthers) => ({ label, logprob, rankAmongOthers }));
    if (own) alternatives.push({ id, label: own[0], logprob: own[1], chosen: true });
    return {
      id,
      text,
      label: own?.[0] ?? text,
      channel: text && offsets[index] === offsets[index + 1] ? "other" : "content",
      logprob: logprobs.token_logprobs[index],
      alternatives: alternatives.sort((a, b) => b.logprob - a.logprob),
    };
  });
}

/** Returns the text that a later request sends as the assistant's message. */
export function contentOf(tokens) {
  const text = tokens.map((token) => (token.channel === "content" ? token.text : "")).join("");
  return tokens.some((token) => token.channel === "reasoning") ? text.trimStart() : text;
}

/** A reply has no answer if it ended within its reasoning, or has only white space and tokens that are in no text. */
export const hasAnswer = (tokens) => contentOf(tokens).trim() !== "";
