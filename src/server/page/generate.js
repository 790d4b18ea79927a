// The three ways to fill a reply: chat, score a text, and continue from an alternative. Also spells token ids.

import { chosenAdapter } from "./adapters.js";
import { call, entriesOf, stream } from "./client.js";
import { contentParts } from "./images.js";
import { cutForeignTokens, originOf, requireSameModel, requireSameWeights } from "./origin.js";
import { alternativeCount, sampling } from "./settings.js";
import { bytesOf, chatTokens, completionTokens } from "./tokens.js";

const COMPLETIONS = "v1/completions";
// The server's flags can change the defaults of these fields, so every request sets them.
const RAW_TEXT_LOGPROBS = { logprobs_mode: "raw", return_tokens_as_token_ids: false };
const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
  return_token_ids: true,
  return_kept_drafts: true,
};

/** Returns the fields that all requests have. A request without a `model` is for the model itself. */
const commonFields = (adapter) => ({ model: adapter, ...RAW_TEXT_LOGPROBS });

/** An aborted request has the status 200, so it would otherwise look complete. */
function requireNotAborted(choice) {
  if (choice.finish_reason === "abort") throw new Error("The server aborted the request.");
}

async function streamInto(reply, request, tokensOf, servedModel, signal) {
  const started = performance.now();
  const firstGenerated = reply.tokens.length;
  let generated = 0;
  let first;
  for await (const chunk of stream(request, signal)) {
    const [choice = {}] = chunk.choices;
    reply.origin ??= originOf(chunk, request.body.model, servedModel);
    cutForeignTokens(reply, choice, firstGenerated);
    requireSameWeights(reply.origin, chunk);
    const tokens = tokensOf(choice);
    tokens.forEach((token, index) => (token.kept = choice.kept_drafts?.includes(generated + index) ?? false));
    generated += tokens.length;
    if (tokens.length) {
      const now = performance.now();
      first ??= { time: now, generated };
      reply.firstTokenMs = first.time - started;
      if (now > first.time) reply.tokensPerSecond = (1000 * (generated - first.generated)) / (now - first.time);
    }
    reply.request = { ...request, body: { ...request.body, seed: chunk.seed } };
    reply.promptIds ??= chunk.prompt_token_ids;
    reply.usage = chunk.usage ?? reply.usage;
    if (choice.finish_reason === "length") reply.ending = "Reached the token limit";
    reply.add(tokens);
    requireNotAborted(choice);
  }
}

export function chat(reply, messages, servedModel, signal) {
  const logprobs = { logprobs: true, top_logprobs: alternativeCount() };
  const body = { ...commonFields(chosenAdapter()), messages, ...sampling(), ...logprobs, ...STREAMED };
  reply.contentParts = contentParts(messages);
  return streamInto(reply, { path: "v1/chat/completions", body }, chatTokens, servedModel, signal);
}

export async function score(reply, prompt, servedModel, signal) {
  const adapter = chosenAdapter();
  const scoring = { echo: true, max_tokens: 0, logprobs: alternativeCount(), return_token_ids: true };
  const request = { path: COMPLETIONS, body: { ...commonFields(adapter), prompt, ...scoring } };
  const response = await call(request, signal);
  const [choice] = response.choices;
  requireNotAborted(choice);
  const tokens = completionTokens(choice);
  reply.origin = originOf(response, adapter, servedModel);
  reply.request = request;
  reply.promptIds = choice.prompt_token_ids.slice(0, -tokens.length);
  reply.add(tokens);
}

/**
 * Returns each token's label, and fails unless the weights of `origin` are still served. `/detokenize` can't do this:
 * it loses the bytes of a partial character, and with some tokenizers a leading space.
 */
export async function spell(ids, origin) {
  // A prompt's first token has no logprob and so no exact label, which is why one more token goes before the ids.
  const body = { ...commonFields(origin.adapter), prompt: [ids[0], ...ids], echo: true, max_tokens: 0, logprobs: 1 };
  const response = await call({ path: COMPLETIONS, body });
  const [choice] = response.choices;
  requireNotAborted(choice);
  requireSameWeights(origin, response);
  return completionTokens(choice).slice(-ids.length).map(({ label }) => label);
}

/** Asks for the token after `prompt`, and fails unless the weights of `origin` gave it. */
async function nextToken({ origin, prompt, parts }, fields, signal) {
  const greedy = { max_tokens: 1, temperature: 0, repetition_penalty: 1 };
  const body = { ...commonFields(origin.adapter), prompt, content_parts: parts, ...greedy, ...fields };
  const response = await call({ path: COMPLETIONS, body }, signal);
  const [choice] = response.choices;
  requireNotAborted(choice);
  requireSameWeights(origin, response);
  return choice;
}

/** Finds an alternative's id by asking for its row again with ids as names. The same bits give the same order. */
async function idOf(alternative, token, context, signal) {
  const logprobs = Math.min(token.alternatives.length, 20);
  const fields = { allowed_token_ids: [token.id], logprobs, return_tokens_as_token_ids: true };
  const [, ...others] = entriesOf((await nextToken(context, fields, signal)).logprobs.top_logprobs[0]);
  return Number(others[alternative.rankAmongOthers][0].replace("token_id:", ""));
}

/**
 * Returns a function that mends a completion's tokens to follow `before`. A completion knows neither of a character
 * that its prompt left unfinished, nor of reasoning.
 */
function joiner(before, replaced) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const decode = (token) => decoder.decode(bytesOf(token), { stream: true });
  before.filter((token) => token.channel !== "other").forEach(decode);
  let reasoning = replaced.channel === "reasoning" || (replaced.channel === "other" && replaced.label === "</think>");
  let atStart = before.length === 0;
  return (token) => {
    const isMarker = reasoning ? token.label === "</think>" : atStart && token.label === "<think>";
    atStart = false;
    if (isMarker) reasoning = !reasoning;
    if (isMarker || token.channel === "other") return { ...token, channel: "other" };
    return { ...token, text: decode(token), channel: reasoning ? "reasoning" : "content" };
  };
}

/** Fills `reply` with the tokens of `source` before `index`, then the alternative, then what the model adds. */
export async function continueFrom(reply, source, index, alternative, servedModel, signal) {
  // The alternative came from the source's model and adapter, whichever adapter is chosen now.
  const { origin } = source;
  requireSameModel(origin, servedModel);
  const before = source.tokens.slice(0, index);
  const replaced = source.tokens[index];
  const prompt = [...source.promptIds, ...before.map((token) => token.id)];
  // The ids of an image are only placeholders, so every request has the images too.
  const parts = source.contentParts;
  const context = { origin, prompt, parts };
  const id = alternative.id ?? (await idOf(alternative, replaced, context, signal));
  // Only the server knows whether this token is in the text, and whether it ends the reply.
  const forced = await nextToken(context, { allowed_token_ids: [id], logprobs: alternativeCount() }, signal);
  const join = joiner(before, replaced);
  reply.origin = origin;
  reply.promptIds = source.promptIds;
  reply.contentParts = parts;
  reply.add([...before, { ...join(completionTokens(forced)[0]), picked: true }]);
  if (forced.finish_reason === "stop") return;
  const rest = { prompt: [...prompt, id], ...sampling(), logprobs: alternativeCount(), ...STREAMED };
  const request = { path: COMPLETIONS, body: { ...commonFields(origin.adapter), ...rest, content_parts: parts } };
  await streamInto(reply, request, (choice) => completionTokens(choice).map(join), servedModel, signal);
}
