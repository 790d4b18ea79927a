// A reply's origin is `{model, adapter, fingerprint}`. All of its tokens have the same one, because a sum of two
// models' logprobs isn't the text's logprob under either.

/** Returns the origin of a response or a chunk. One from an adapter doesn't name its base, which is `servedModel`. */
export function originOf(response, adapter, servedModel) {
  return { model: adapter ? servedModel : response.model, adapter, fingerprint: response.system_fingerprint };
}

export function requireSameModel({ model }, servedModel) {
  if (model === servedModel) return;
  throw new Error(`This reply is from ${model}, but the server now has ${servedModel}. Send the text again to use it.`);
}

function weightsChanged({ model, adapter }) {
  const name = adapter ? `The adapter ${adapter} or its model` : `The model ${model}`;
  return new Error(`${name} has changed since this reply began. Send the text again to use the new version.`);
}

/** The fingerprint follows the weights, so it also tells when a name has been given to another model or adapter. */
export function requireSameWeights(origin, response) {
  if (response.system_fingerprint !== origin.fingerprint) throw weightsChanged(origin);
}

/**
 * Cuts `reply` before the first generated token that other weights decided, and then throws. A chunk has only its last
 * token's fingerprint, so an update within a chunk may not show until the last chunk lists the spans of each version.
 * `firstGenerated` is the index in `reply` of the stream's first token.
 */
export function cutForeignTokens(reply, { weight_versions: spans, system_fingerprints: fingerprints }, firstGenerated) {
  if (!fingerprints) return;
  const { fingerprint } = reply.origin;
  const foreign = spans.find(({ start, end }, index) => start < end && fingerprints[index] !== fingerprint);
  if (!foreign) return;
  reply.truncate(firstGenerated + foreign.start);
  throw weightsChanged(reply.origin);
}
