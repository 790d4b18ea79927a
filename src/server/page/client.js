// Talks to the server. A request is `{path, body}`, and a seed is a string: a number would lose its low bits.

import { apiKey } from "./settings.js";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Quotes inside JSON strings are escaped, so these patterns match only keys.
const serialize = (body) => JSON.stringify(body).replace(/"seed":"(-?\d+)"/, '"seed":$1');

function parse(json) {
  const withExactSeed = json.replace(/"seed":(\d+)(?=[,}])/g, '"seed":"$1"');
  // JavaScript moves keys that look like integers to the front, unless they are marked.
  return JSON.parse(withExactSeed.replace(/([{,])"(\d+)":/g, '$1"\\u0000$2":'));
}

/** Returns the entries of a map in a reply, in the server's order. */
export const entriesOf = (map) => Object.entries(map).map(([key, value]) => [key.replace(/^\0(?=\d+$)/, ""), value]);

async function send({ path, body }, signal) {
  const headers = {};
  if (body) headers["Content-Type"] = "application/json";
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const options = { method: body ? "POST" : "GET", headers, body: body && serialize(body), signal };
  const response = await fetch(path, options).catch((cause) => {
    throw new ApiError(`The request didn't reach the server: ${cause.message}`);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(reply?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

export async function call(request, signal) {
  return parse(await (await send(request, signal)).text());
}

export async function* stream(request, signal) {
  const reader = (await send(request, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let ended = false;
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done && ended) return;
    if (done) throw new ApiError("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      ended = data === "[DONE]";
      if (ended) break;
      const chunk = parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}

export function curlCommand({ path, body }) {
  const address = new URL(path, document.baseURI).href.replaceAll("'", "'\\''");
  // A quoted here-document expands nothing, and has no length limit as an argument has.
  const lines = [
    `curl --silent --show-error --no-buffer '${address}'`,
    ...(apiKey() ? ['--header "Authorization: Bearer $VERIROW_API_KEY"'] : []),
    "--header 'Content-Type: application/json'",
    `--data-binary @- <<'JSON'\n${serialize(body)}\nJSON\n`,
  ];
  return lines.join(" \\\n  ");
}
