// The keyboard.

import { isInView } from "./still.js";

const TYPING_MS = 1500;

const $ = (selector) => document.querySelector(selector);
const items = () => [...document.querySelectorAll("[data-item]")];
const rowOf = (item) => item?.closest("[id]").id;

// The row last visited, and those around it in case it goes. The history's entry keeps it for the way back.
let place = history.state ?? {};

addEventListener("focusin", ({ target }) => {
  const all = items();
  const at = all.indexOf(target.closest("[data-item]"));
  if (at >= 0) place = { row: rowOf(all[at]), before: rowOf(all[at - 1]), after: rowOf(all[at + 1]) };
});
addEventListener("click", () => history.replaceState(place, ""), { capture: true });

function step(by) {
  const all = items();
  const find = (row) => all.find((item) => rowOf(item) === row);
  const { row, before, after } = place;
  const inView = all.filter(isInView);
  const neighbour = find(by > 0 ? after : before) ?? find(by > 0 ? before : after);
  const here = find(row);
  const next = here ? (all[all.indexOf(here) + by] ?? here) : neighbour;
  (next ?? (inView.length ? inView : all).at(by > 0 ? 0 : -1))?.focus();
}

// When a card closes under someone who is typing, the rest of their sentence must not act as commands.
let typedAt = -Infinity;
let focused;

addEventListener("changing", () => (focused = document.activeElement));
addEventListener("changed", () => {
  if (focused?.matches(":disabled")) focused.closest("[data-item]")?.focus({ preventScroll: true });
});

let previousKey = "";

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isGoing = previousKey === "g";
  const isInField = target.matches("input, textarea, select");
  const wasCutOff = !isInField && event.timeStamp - typedAt < TYPING_MS;
  previousKey = "";
  typedAt = key.length === 1 && (wasCutOff || (isInField && target.closest("[data-stay]"))) ? event.timeStamp : typedAt;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
    target.form.requestSubmit();
  } else if (key === "Escape") {
    const menu = $("details.menu[open]");
    typedAt = -Infinity;
    menu?.removeAttribute("open");
    if (menu) menu.querySelector("summary").focus();
    else target.blur?.();
  } else if (!(isInField || wasCutOff || event.ctrlKey || event.metaKey || event.altKey)) {
    previousKey = key;
    if (isGoing) $(`[data-key="${CSS.escape(key)}"]`)?.click();
    else if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
    else if (key === "/" && $("[data-search]")) {
      event.preventDefault();
      $("[data-search]").focus();
    }
  }
});
