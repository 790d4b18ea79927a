// Connects the controls to the conversation threads, and runs one request at a time.

import { listAdapters } from "./adapters.js";
import { call } from "./client.js";
import { announce, byId, element } from "./dom.js";
import { BANDS } from "./format.js";
import { chat, continueFrom, score } from "./generate.js";
import { closePopover, popoverIsOpen, watchTokens } from "./popover.js";
import { Reply } from "./reply.js";
import { askForKey, onKeyChange, settingsAreValid, systemMessage } from "./settings.js";
import { Thread } from "./thread.js";
import { contentOf } from "./tokens.js";

const MODES = {
  chat: { action: "Send", field: "Message", placeholder: "Write a message" },
  score: { action: "Score", field: "Text to score", placeholder: "Write or paste a text" },
};

const input = byId("input");
const scroller = byId("scroller");
const threads = { chat: new Thread(byId("chat"), stop), score: new Thread(byId("score"), stop) };
const modeButton = (name) => byId("modes").querySelector(`[value=${name}]`);
let mode = "chat";
let running;
let followsEnd = true;
let lastScrollTop = 0;
let scrollFrame;

function stop() {
  running?.abort();
}

function showControls() {
  const { action, field, placeholder } = MODES[mode];
  for (const name of Object.keys(MODES)) byId(name).hidden = name !== mode;
  modeButton(mode).checked = true;
  input.placeholder = placeholder;
  input.setAttribute("aria-label", field);
  byId("send").textContent = running ? "Stop" : action;
}

function showError(error) {
  const needsKey = error?.status === 401;
  byId("error").textContent = needsKey ? `Enter an API key. The server says: ${error.message}` : (error?.message ?? "");
  if (needsKey) askForKey();
}

/** Scrolls to the end of the reply, at most once a frame, because reading the height lays out the whole reply. */
function followEnd() {
  cancelAnimationFrame(scrollFrame);
  scrollFrame = requestAnimationFrame(() => {
    if (followsEnd && !popoverIsOpen()) scroller.scrollTop = scroller.scrollHeight;
  });
}

async function run(reply, fill) {
  stop();
  const controller = new AbortController();
  running = controller;
  showError(null);
  showControls();
  try {
    await fill(controller.signal);
    announce(contentOf(reply.tokens));
  } catch (error) {
    reply.ending = controller.signal.aborted ? "Stopped" : "Cut off by an error";
    if (!controller.signal.aborted) showError(error);
  }
  if (running === controller) running = undefined;
  reply.finish();
  showControls();
  followEnd();
}

async function submit() {
  const text = input.value;
  if (running || !text || !settingsAreValid()) return;
  const thread = threads[mode];
  const reply = new Reply(followEnd);
  let fill = (signal) => score(reply, text, signal);
  if (mode === "chat") {
    const system = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
    const messages = [...system, ...thread.messages(), { role: "user", content: text }];
    fill = (signal) => chat(reply, messages, signal);
  }
  thread.addTurn(mode === "chat" ? text : undefined, reply);
  input.value = "";
  followsEnd = true;
  followEnd();
  await run(reply, fill);
  if (reply.tokens.length === 0) {
    thread.removeTurn(reply);
    // The next message may have been begun meanwhile, and the caret stays in it.
    if (input.value) input.setRangeText(`${text}\n\n`, 0, 0);
    else input.value = text;
  }
}

function pick({ reply: source, index }, alternative) {
  if (!settingsAreValid()) return;
  const thread = threads[mode];
  // The source stays in view until the new version has tokens, so a failure changes nothing.
  const reply = new Reply((added) => {
    if (!added.at(-1)?.picked) return followEnd();
    thread.addVersion(source, reply);
    reply.nodes[index].focus();
    closePopover();
    followsEnd = !reply.node.parentNode.nextSibling;
  });
  run(reply, (signal) => continueFrom(reply, source, index, alternative, signal));
}

async function fetchModels() {
  const [model, ...adapters] = (await call({ path: "v1/models" })).data;
  listAdapters(adapters.map(({ id }) => id));
  return model;
}

async function describeModel() {
  try {
    const model = await fetchModels();
    byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
    showError(null);
    if ((await call({ path: "tokenizer_info" })).chat_template) return;
    modeButton("chat").disabled = true;
    byId("no-template").hidden = false;
    mode = "score";
    showControls();
  } catch (error) {
    showError(error);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) stop();
  else submit();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});
byId("clear").addEventListener("click", () => {
  stop();
  threads[mode].clear();
  showError(null);
  input.focus();
});
byId("modes").addEventListener("change", ({ target }) => {
  stop();
  mode = target.value;
  showControls();
});
scroller.addEventListener("scroll", () => {
  // The view stops following the end only when the user scrolls up, since a growing reply also moves the end away.
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) followsEnd = true;
  else if (scroller.scrollTop < lastScrollTop) followsEnd = false;
  lastScrollTop = scroller.scrollTop;
});

byId("legend").append(...BANDS.map(({ name }, band) => element("li", { "data-band": band }, name)));
watchTokens(pick);
onKeyChange(describeModel);
// A trainer may have loaded adapters meanwhile. Any error shows with the next request.
for (const target of [window, byId("adapter")]) target.addEventListener("focus", () => fetchModels().catch(() => {}));
showControls();
describeModel();
