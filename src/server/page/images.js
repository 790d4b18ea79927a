// The images of the next chat message. An image is `{name, url}`, where `url` is a `data:` URL of the file's own bytes.

import { announce, button, byId, element } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// This is the server's limit. A far larger file wouldn't fit in a string.
const MAX_FILE_MIB = 64;

const list = byId("attachments");
const chooser = byId("image-files");
let attached = [];
let reading = Promise.resolve();
let refusedCount = 0;

export const thumbnail = ({ name, url }) => element("img", { class: "thumbnail", src: url, alt: name, title: name });

/** Returns the `content` of a user's message. */
export function messageContent({ text, images }) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Returns the images of `messages` as the `content_parts` of a completion, or undefined if there are none. */
export function contentParts(messages) {
  const parts = messages.flatMap(({ content }) => content).filter((part) => part.type === "image_url");
  return parts.length ? parts.map(({ type, image_url: { url } }) => ({ type, url })) : undefined;
}

export const hasAttachments = () => attached.length > 0;

/** Waits for the files that are being read, and returns whether all of them were attached. */
export async function finishReading() {
  const before = refusedCount;
  await reading;
  return refusedCount === before;
}

export function takeAttachments() {
  const taken = attached;
  attached = [];
  list.replaceChildren();
  return taken;
}

/** Puts the images of a message that failed ahead of any that were attached since. */
export function restoreAttachments(images) {
  attached.unshift(...images);
  list.prepend(...images.map(listItem));
}

function listItem(image) {
  const remove = () => {
    attached = attached.filter((other) => other !== image);
    item.remove();
    announce(`Removed ${image.name}.`);
    byId("input").focus();
  };
  const item = element("li", {}, thumbnail(image), button({ "aria-label": `Remove ${image.name}` }, remove, "×"));
  return item;
}

function read(file) {
  const { name, size, type } = file;
  // The browser takes the type from the name. If it finds none, the server judges the file by its bytes.
  if (type && !TYPES.includes(type)) throw new Error(`${name} is not a PNG, JPEG, WebP or GIF file.`);
  if (size > MAX_FILE_MIB * 2 ** 20) throw new Error(`${name} is larger than ${MAX_FILE_MIB} MiB.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve({ name, url: reader.result }));
    reader.addEventListener("error", () => reject(new Error(`${name} can't be read: ${reader.error.message}`)));
    reader.readAsDataURL(file);
  });
}

/** Returns an error that names the files that were refused, if any were. */
async function attach(files) {
  const problems = [];
  for (const file of files) {
    try {
      const image = await read(file);
      attached.push(image);
      list.append(listItem(image));
      announce(`Attached ${image.name}.`);
    } catch (error) {
      refusedCount += 1;
      problems.push(error.message);
    }
  }
  return problems.length ? new Error(problems.join(" ")) : undefined;
}

/** Starts taking files that are chosen, pasted or dropped. `showError` gets each outcome, which may be no error. */
export function watchFiles(isChat, showError) {
  const add = (files) => {
    if (!isChat()) return showError(new Error("Only a chat message can have images."));
    // Files keep the order in which they were added, however long each takes to read.
    reading = reading.then(() => attach(files)).then(showError);
  };
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    add([...chooser.files]);
    // Otherwise choosing the same file again would be no change.
    chooser.value = "";
  });
  byId("input").addEventListener("paste", ({ clipboardData: { files, types } }) => {
    // Office programs copy a text together with a picture of it. The browser pastes the text as usual.
    if (files.length && (isChat() || !types.includes("text/plain"))) add([...files]);
  });
  // The whole page takes a drop, because the browser would otherwise open the file in place of the conversation.
  document.addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    add([...event.dataTransfer.files]);
  });
}
