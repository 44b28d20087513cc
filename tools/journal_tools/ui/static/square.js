// The conversation: following its end, keeping what is being read, and noting what has been in view.

import { isAimingAt, isInView } from "./still.js";

const PAGE_SIZE = 50;

const $ = (selector) => document.querySelector(selector);
const entries = () => [...document.querySelectorAll("#talk > [id]")];

function isFollowing() {
  const { isCollapsed, anchorNode } = getSelection();
  const isReading = $("#talk .say:focus-within") || (!isCollapsed && $("#talk")?.contains(anchorNode));
  const isAiming = isAimingAt("#talk a", "#talk .say:has(.is-open)");
  return $("[data-follow]") && !isReading && !isAiming && innerHeight + scrollY >= document.body.scrollHeight - 40;
}

export const toEnd = () => scrollTo(0, document.body.scrollHeight);

export function follow() {
  if ($("[data-follow]")) toEnd();
}

// More than a screenful at once would carry off what is being read, and hide some of what is new.
export function whileFollowing(change) {
  const wasFollowing = isFollowing();
  change();
  if (wasFollowing && document.body.scrollHeight - scrollY - innerHeight < innerHeight / 2) follow();
}

export function firstToKeep() {
  const all = entries();
  const first = isFollowing() ? Math.min(all.findIndex(isInView), all.length - PAGE_SIZE) : 0;
  return all.length ? [all[Math.max(first, 0)].id.replace("act-", "")] : [];
}

// A say has been in view once both of its ends have, clear of the header and the composer.
const tops = new Set();
const bottoms = new Set();

function noteWhatIsInView() {
  if (document.hidden || !$("#talk")) return;
  const ceiling = Math.max($("#top").getBoundingClientRect().bottom, 0);
  const floor = Math.min($(".composer")?.getBoundingClientRect().top ?? Infinity, innerHeight);
  for (const say of document.querySelectorAll("[data-unseen]")) {
    const { top, bottom } = say.querySelector(".text").getBoundingClientRect();
    if (ceiling <= top && top < floor) tops.add(say.dataset.unseen);
    if (ceiling < bottom && bottom <= floor) bottoms.add(say.dataset.unseen);
  }
}

for (const type of ["scroll", "resize", "changed", "visibilitychange"]) addEventListener(type, noteWhatIsInView);

export function beenInView() {
  noteWhatIsInView();
  return [...tops.intersection(bottoms)];
}

export function forgetViewed(ids) {
  for (const id of ids) tops.delete(id);
}
