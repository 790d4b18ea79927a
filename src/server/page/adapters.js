// The menu of adapters, which shows once the server has any.

import { byId, element } from "./dom.js";

const menu = byId("adapter");

/** Returns the chosen adapter's name, or undefined for the model itself. */
export const chosenAdapter = () => menu.value || undefined;

/** A chosen adapter that is gone stays chosen, so that no reply comes from other weights than the menu shows. */
export function listAdapters(names) {
  const chosen = menu.value;
  const listed = chosen && !names.includes(chosen) ? [...names, chosen] : names;
  if (JSON.stringify(["", ...listed]) === JSON.stringify([...menu.options].map(({ value }) => value))) return;
  const options = listed.map((name) => element("option", { value: name }, name));
  menu.replaceChildren(element("option", { value: "" }, "No adapter"), ...options);
  menu.value = chosen;
  menu.hidden = listed.length === 0;
}
