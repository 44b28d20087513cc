// What is typed into a form with `data-draft` lasts as long as the tab, wherever that goes meanwhile.

import { idOf } from "./morph.js";

const keyOf = (form) => `${new URL(".", location.href).pathname}${idOf(form)}`;
const isDrafted = (control) => control.name && control.name !== "by" && !["hidden", "submit"].includes(control.type);
const controlsOf = (form) => [...form.elements].filter(isDrafted);
const isTickable = (control) => ["checkbox", "radio"].includes(control.type);
const nameOf = (control) => (isTickable(control) ? `${control.name}=${control.value}` : control.name);

export function saveDraft(form) {
  const held = controlsOf(form).map((each) => [nameOf(each), isTickable(each) ? each.checked : each.value]);
  const draft = { held: Object.fromEntries(held), reply: form.elements.reply?.value };
  try {
    sessionStorage.setItem(keyOf(form), JSON.stringify(draft));
  } catch {
    // Storage is full or switched off. The page itself still holds the text.
  }
}

function draftOf(form) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(form)));
  } catch {
    return null;
  }
}

const restored = new WeakSet();

export function restoreDrafts() {
  for (const form of document.querySelectorAll("form[data-draft]")) {
    const draft = draftOf(form);
    for (const control of controlsOf(form).filter((each) => !restored.has(each))) {
      restored.add(control);
      const held = draft?.held[nameOf(control)];
      if (held !== undefined) control[isTickable(control) ? "checked" : "value"] = held;
    }
  }
}

// Return what the square's draft was a reply to.
export function draftedReply() {
  const draft = document.querySelector("#say") && draftOf(document.querySelector("#say"));
  return draft?.held.body ? draft.reply : undefined;
}

addEventListener("input", ({ target }) => target.form?.hasAttribute("data-draft") && saveDraft(target.form));
addEventListener("changed", restoreDrafts);
