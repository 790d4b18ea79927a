// The three ways to fill a reply: chat, score a text, and continue from an alternative.

import { chosenModel } from "./adapters.js";
import { call, entriesOf, stream } from "./client.js";
import { alternativeCount, sampling } from "./settings.js";
import { bytesOf, chatTokens, completionTokens } from "./tokens.js";

const COMPLETIONS = "v1/completions";
const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
  return_token_ids: true,
  return_kept_drafts: true,
};

async function streamInto(reply, request, tokensOf, signal) {
  const started = performance.now();
  let generated = 0;
  let first;
  for await (const chunk of stream(request, signal)) {
    const [choice = {}] = chunk.choices;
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
  }
}

export function chat(reply, messages, signal) {
  reply.model = chosenModel();
  const body = { ...reply.model, messages, ...sampling(), logprobs: true, top_logprobs: alternativeCount(), ...STREAMED };
  return streamInto(reply, { path: "v1/chat/completions", body }, chatTokens, signal);
}

export async function score(reply, prompt, signal) {
  reply.model = chosenModel();
  const body = { ...reply.model, prompt, echo: true, max_tokens: 0, logprobs: alternativeCount(), return_token_ids: true };
  const request = { path: COMPLETIONS, body };
  const [choice] = (await call(request, signal)).choices;
  const tokens = completionTokens(choice);
  reply.request = request;
  reply.promptIds = choice.prompt_token_ids.slice(0, -tokens.length);
  reply.add(tokens);
}

/** `context` has the prompt, and the model if it is an adapter. */
async function nextToken(context, fields, signal) {
  const body = { ...context, max_tokens: 1, temperature: 0, repetition_penalty: 1, ...fields };
  return (await call({ path: COMPLETIONS, body }, signal)).choices[0];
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
export async function continueFrom(reply, source, index, alternative, signal) {
  const [before, replaced] = [source.tokens.slice(0, index), source.tokens[index]];
  const prompt = [...source.promptIds, ...before.map((token) => token.id)];
  // The alternative came from the source's adapter, whichever is chosen now.
  reply.model = source.model;
  const context = { ...reply.model, prompt };
  const id = alternative.id ?? (await idOf(alternative, replaced, context, signal));
  // Only the server knows whether this token is in the text, and whether it ends the reply.
  const forced = await nextToken(context, { allowed_token_ids: [id], logprobs: alternativeCount() }, signal);
  const join = joiner(before, replaced);
  reply.promptIds = source.promptIds;
  reply.add([...before, { ...join(completionTokens(forced)[0]), picked: true }]);
  if (forced.finish_reason === "stop") return;
  const body = { ...reply.model, prompt: [...prompt, id], ...sampling(), logprobs: alternativeCount(), ...STREAMED };
  await streamInto(reply, { path: COMPLETIONS, body }, (choice) => completionTokens(choice).map(join), signal);
}
