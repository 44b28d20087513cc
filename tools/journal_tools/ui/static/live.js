// Keeps the page live.
//
// It asks for the journal's position twice a second, which holds no connection open however many
// tabs there are. When the position has moved it fetches the same address again, and says in `X-Shown`
// what the page must go on showing.

import { morph } from "./morph.js";
import { holdStill, isAimingAt, removePadding } from "./still.js";
import { firstToKeep, whileFollowing } from "./square.js";

const POLL_MS = 500;
const STALE_MS = 2000; // Ages, deadlines and presence change without any event.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

let refreshedAt = performance.now();
let refreshes = Promise.resolve();

function shownNumbers() {
  const cards = [...document.querySelectorAll("[data-stay]:not([data-closed])")].map((card) => card.dataset.stay);
  return [document.querySelector("[data-shown]")?.dataset.shown, ...cards].filter(Boolean);
}

// A list that is about to be pressed keeps its rows. The server brings them up to date, and adds none.
function rowsToKeep() {
  const rows = isAimingAt("[data-rows]") ? document.querySelectorAll("[data-row]") : [];
  return [...rows].map((row) => row.dataset.row);
}

// Which part of a run or the square an address shows. To begin a reply is not to look elsewhere.
function viewOf(address) {
  const fields = new URL(address).searchParams;
  fields.delete("reply");
  return String(fields);
}

let shownView = viewOf(location.href);

async function fetchAndShow(isAfresh) {
  const address = location.href;
  const hasMoved = isAfresh || viewOf(address) !== shownView;
  const rows = rowsToKeep();
  const shown = [...shownNumbers(), ...(hasMoved ? [] : [...firstToKeep(), ...rows])];
  const html = await (await fetch(address, { headers: { "X-Shown": shown.join() } })).text();
  const fresh = new DOMParser().parseFromString(html, "text/html");
  if (!fresh.querySelector("main") || address !== location.href) return;
  if (rowsToKeep().length > rows.length) return fetchAndShow(isAfresh); // The pointer has come meanwhile.
  document.title = fresh.title;
  const change = () => morph(document.body, fresh.body);
  dispatchEvent(new Event("changing"));
  if (hasMoved) {
    removePadding();
    change();
  } else {
    whileFollowing(() => holdStill(change));
  }
  [refreshedAt, shownView] = [performance.now(), viewOf(address)];
  dispatchEvent(new Event("changed"));
}

// One at a time, so that whoever awaits a refresh finds a page no older than their call.
export function refresh({ isAfresh = false } = {}) {
  return (refreshes = refreshes.then(() => fetchAndShow(isAfresh)).catch(() => showConnection(false)));
}

function showConnection(isLive) {
  const live = document.querySelector("#live");
  if (live.className === (isLive ? "on" : "off")) return;
  live.className = isLive ? "on" : "off";
  live.textContent = isLive ? "Live" : "Disconnected";
}

export async function stayLive() {
  for (let shown; ; await pause(POLL_MS)) {
    if (document.hidden) continue;
    try {
      const response = await fetch("position", { signal: AbortSignal.timeout(10_000) });
      if (!response.ok) throw new Error(response.statusText);
      const position = await response.text();
      const began = performance.now();
      showConnection(true);
      if (position !== shown || document.querySelector("[data-busy]") || began - refreshedAt > STALE_MS) {
        await refresh();
        shown = position;
        await pause(2 * (performance.now() - began)); // A costly page gets a third of a core at most.
      }
    } catch {
      showConnection(false);
    }
  }
}
