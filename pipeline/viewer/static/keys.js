// The keys, and the dialog that lists them.

import { $, element } from "./dom.js";

const actions = new Map();

/** Run `action` on any of some keys, which are written as "z", "ctrl+z" or "ctrl+shift+z". It is given the key. */
export function onKey(keys, action) {
  for (const key of keys) actions.set(key, action);
}

/** As `onKey`, and list it in the dialog with the key as `shown`. */
export function listKey(shown, meaning, keys = [], action = null) {
  onKey(keys, action);
  $("#keys dl").append(element("dt", {}, meaning), element("dd", {}, element("kbd", {}, shown)));
}

export const isTyping = (event) => event.target.matches?.("[type=text], [type=search], [type=number], dialog *");

addEventListener("keydown", (event) => {
  const modifiers = event.ctrlKey || event.metaKey ? `ctrl+${event.shiftKey ? "shift+" : ""}` : "";
  const key = modifiers + event.key.toLowerCase();
  const isForControl = event.target.matches?.(key === "enter" ? "button, a, summary" : "[type=range]");
  if (isTyping(event) || event.altKey || !actions.has(key) || (isForControl && /^(enter|arrow)/.test(key))) return;
  event.preventDefault();
  actions.get(key)(key);
});

$("#show-keys").onclick = () => $("#keys").showModal();
onKey(["?"], $("#show-keys").onclick);
