// Connects the controls to the conversation threads, and runs one request at a time.

import { listAdapters } from "./adapters.js";
import { Classification } from "./classification.js";
import { classify } from "./classify.js";
import { call } from "./client.js";
import { announce, byId, element } from "./dom.js";
import { BANDS } from "./format.js";
import { chat, continueFrom, score } from "./generate.js";
import {
  finishReading,
  hasAttachments,
  messageContent,
  restoreAttachments,
  takeAttachments,
  watchFiles,
} from "./images.js";
import { closePopover, popoverIsOpen, watchTokens } from "./popover.js";
import { Reply } from "./reply.js";
import { askForKey, checkSettings, onKeyChange, systemMessage } from "./settings.js";
import { Thread } from "./thread.js";

const MODES = {
  chat: { action: "Send", field: "Message", placeholder: "Write a message" },
  score: { action: "Score", field: "Text to score", placeholder: "Write or paste a text" },
  classify: { action: "Classify", field: "Text to classify", placeholder: "Write or paste a text" },
};

const input = byId("input");
const scroller = byId("scroller");
const threads = Object.fromEntries(Object.keys(MODES).map((name) => [name, new Thread(byId(name), stop)]));
const modeButton = (name) => byId("modes").querySelector(`[value=${name}]`);
let mode = "chat";
let running;
/** The entry of `/v1/models`, as JSON, for which the page last looked up the chat template. */
let knownModel;
let hasChatTemplate;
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
  byId("question").hidden = mode !== "classify";
  for (const id of ["attach", "attachments"]) byId(id).hidden = mode !== "chat";
  input.placeholder = placeholder;
  input.setAttribute("aria-label", field);
  byId("send").textContent = running ? "Stop" : action;
}

function showError(error) {
  const needsKey = error?.status === 401;
  byId("error").textContent = needsKey ? `Enter an API key. The server says: ${error.message}` : (error?.message ?? "");
  if (needsKey) askForKey();
}

function settingsAreValid() {
  const error = checkSettings();
  if (error) showError(error);
  return !error;
}

function allowChat(allowed) {
  hasChatTemplate = allowed;
  modeButton("chat").disabled = !allowed;
  byId("no-template").hidden = allowed;
  if (!allowed && mode === "chat") mode = "score";
  showControls();
}

/** Shows the model and the adapters that the server has now, and returns the model's name. */
async function refreshModel(signal) {
  const [model, ...adapters] = (await call({ path: "v1/models" }, signal)).data;
  listAdapters(adapters.map(({ id }) => id));
  byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
  // The tokenizer's settings can be large. The entry has the server's start time, so it changes when they may have.
  const entry = JSON.stringify(model);
  if (entry !== knownModel) {
    allowChat(Boolean((await call({ path: "tokenizer_info" }, signal)).chat_template));
    knownModel = entry;
  }
  return model.id;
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
    // The server may have restarted with another model since the last request.
    const servedModel = await refreshModel(controller.signal);
    await fill(servedModel, controller.signal);
    announce(reply.announcement);
  } catch (error) {
    reply.ending = controller.signal.aborted ? "Stopped" : "Cut off by an error";
    if (!controller.signal.aborted) showError(error);
    // If it was the page that refused the rest of a stream, the server is still generating it.
    controller.abort();
  }
  if (running === controller) running = undefined;
  reply.finish();
  showControls();
  followEnd();
}

async function submit() {
  // An image that was pasted just before Enter belongs to this message.
  if (!(await finishReading())) return;
  const text = input.value;
  const hasImages = mode === "chat" && hasAttachments();
  if (running || !(text || hasImages) || !settingsAreValid()) return;
  const images = hasImages ? takeAttachments() : [];
  const thread = threads[mode];
  const reply = mode === "classify" ? new Classification(text) : new Reply(followEnd);
  let fill = (servedModel, signal) => score(reply, text, servedModel, signal);
  if (mode === "chat") {
    const system = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
    const messages = [...system, ...thread.messages(), { role: "user", content: messageContent({ text, images }) }];
    fill = (servedModel, signal) => chat(reply, messages, servedModel, signal);
  } else if (mode === "classify") {
    fill = (servedModel, signal) => classify(reply, text, hasChatTemplate, servedModel, signal);
  }
  thread.addTurn(mode === "chat" ? { text, images } : undefined, reply);
  input.value = "";
  followsEnd = true;
  followEnd();
  await run(reply, fill);
  if (reply.isEmpty) {
    thread.removeTurn(reply);
    restoreAttachments(images);
    // The next message may have been begun meanwhile, and the caret stays in it.
    if (!input.value) input.value = text;
    else if (text) input.setRangeText(`${text}\n\n`, 0, 0);
  }
}

function pick({ reply: source, index }, alternative) {
  if (!settingsAreValid()) return;
  const thread = threads[mode];
  // The source stays in view until the new version has tokens, so a failure changes nothing.
  const reply = new Reply((added) => {
    if (!added.at(-1)?.picked) return followEnd();
    closePopover();
    // The new version takes the focus only from the one that it replaces, since the user may be typing by now.
    const sourceHasFocus = source.node.contains(document.activeElement);
    thread.addVersion(source, reply);
    if (sourceHasFocus) {
      reply.nodes[index].focus();
      // Focusing a token opens its alternatives, which would cover the continuation.
      closePopover();
    }
    followsEnd = !reply.node.parentNode.nextSibling;
  });
  run(reply, (servedModel, signal) => continueFrom(reply, source, index, alternative, servedModel, signal));
}

async function connect() {
  showError(null);
  try {
    await refreshModel();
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
watchFiles(() => mode === "chat", showError);
onKeyChange(connect);
// The server may have restarted, or a trainer may have loaded adapters. Any error shows with the next request.
for (const target of [window, byId("adapter")]) target.addEventListener("focus", () => refreshModel().catch(() => {}));
showControls();
connect();
