// Keeps the page live. Every link and form also works without this script.
//
// It asks for the journal's position twice a second, which holds no connection open however many
// tabs there are. When the position has moved it fetches the same address again, and changes only
// the nodes that differ, so that focus, scrolling and half-typed answers survive.

const POLL_MS = 500;
const STALE_MS = 10_000; // Ages and presence change without any event.

const $ = (selector) => document.querySelector(selector);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const isAtEnd = () => innerHeight + scrollY >= document.body.scrollHeight - 40;
const follow = () => $("[data-follow]") && scrollTo(0, document.body.scrollHeight);
// An input named "id" hides its form's own `id`.
const idOf = (node) => node.getAttribute?.("id") ?? "";

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }

  // Children pair up by id, and otherwise in order among those of their kind.
  const keyOf = (node) => `${node.nodeName}#${idOf(node)}`;
  const spare = Map.groupBy([...old.childNodes], keyOf);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const unpaired of [...spare.values()].flat()) unpaired.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    // Moving an element would take its focus, so the white space around it moves instead.
    while (kept?.nodeType === Node.ELEMENT_NODE && next?.nodeType === Node.TEXT_NODE) {
      const space = next;
      next = next.nextSibling;
      space.remove();
    }
    if (kept) morph(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

let refreshedAt = performance.now();
let refreshes = Promise.resolve();

async function fetchAndShow() {
  const html = await (await fetch(location.href)).text();
  const fresh = new DOMParser().parseFromString(html, "text/html");
  if (!fresh.querySelector("main")) return;
  const wasAtEnd = isAtEnd();
  document.title = fresh.title;
  morph(document.body, fresh.body);
  if (wasAtEnd) follow();
  refreshedAt = performance.now();
}

// One at a time, so that whoever awaits a refresh finds a page no older than their call.
const refresh = () => (refreshes = refreshes.then(fetchAndShow).catch(() => showConnection(false)));

function showConnection(isLive) {
  const live = $("#live");
  if (live.className === (isLive ? "on" : "off")) return;
  live.className = isLive ? "on" : "off";
  live.textContent = isLive ? "Live" : "Disconnected";
}

async function stayLive() {
  for (let shown; ; await pause(POLL_MS)) {
    if (document.hidden) continue;
    try {
      const response = await fetch("position");
      if (!response.ok) throw new Error(response.statusText);
      const position = await response.text();
      const began = performance.now();
      showConnection(true);
      if (position !== shown || $("[data-busy]") || began - refreshedAt > STALE_MS) {
        await refresh();
        shown = position;
        await pause(2 * (performance.now() - began)); // A costly page gets a third of a core at most.
      }
    } catch {
      showConnection(false);
    }
  }
}

let noticeTimer;

function announce(text) {
  $("#notice").textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("#notice").textContent = ""), 5000);
}

const sending = new WeakSet();

async function send(form, submitter) {
  const fault = form.querySelector(".fault");
  const complain = (text) => {
    const sentence = text[0].toUpperCase() + text.slice(1);
    if (fault) fault.textContent = sentence;
    else announce(sentence);
  };
  let outcome;
  try {
    const response = await fetch(form.getAttribute("action"), {
      method: "POST",
      headers: { Accept: "application/json" },
      body: new URLSearchParams(new FormData(form, submitter)),
    });
    const isJson = response.headers.get("Content-Type") === "application/json";
    outcome = isJson ? await response.json() : { fault: await response.text() };
  } catch {
    outcome = { fault: "The console does not answer: is `journal ui` still running?" };
  }
  if (outcome.fault) return complain(outcome.fault);
  if (fault) fault.textContent = "";
  announce(outcome.notice);
  if (form.matches("#say")) history.replaceState(null, "", outcome.address);
  form.reset();
  form.closest("details")?.removeAttribute("open");
  await refresh();
  if (form.matches("#say, #join")) {
    $("#body")?.focus();
    follow();
  }
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  send(form, event.submitter).finally(() => sending.delete(form));
});

// The second click of a double click would land on the question that has moved up into this one's place.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());

// A link to another view of this run or square changes the page in place, which keeps a draft.
addEventListener("click", async (event) => {
  const href = event.target.closest("main a[href]")?.getAttribute("href");
  if (!href || href.startsWith("#") || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  const [from, to] = [new URL(location.href), new URL(href, location.href)];
  if (!to.hash || to.pathname !== from.pathname || to.searchParams.get("id") !== from.searchParams.get("id")) return;
  event.preventDefault();
  history.pushState(null, "", to);
  await refresh();
  const target = document.getElementById(to.hash.slice(1));
  target?.scrollIntoView({ block: "nearest" });
  target?.focus({ preventScroll: true });
});
addEventListener("popstate", refresh);

function step(by) {
  const items = [...document.querySelectorAll("[data-item]")];
  const at = items.findIndex((item) => item.contains(document.activeElement));
  (at < 0 ? items.at(by > 0 ? 0 : -1) : items[at + by])?.focus();
}

let previousKey = "";

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isGoing = previousKey === "g";
  previousKey = "";
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
    target.form.requestSubmit();
  } else if (key === "Escape") {
    const menu = $("details.menu[open]");
    menu?.removeAttribute("open");
    if (menu) menu.querySelector("summary").focus();
    else target.blur?.();
  } else if (!target.matches("input, textarea, select") && !(event.ctrlKey || event.metaKey || event.altKey)) {
    previousKey = key;
    if (isGoing) $(`[data-key="${CSS.escape(key)}"]`)?.click();
    else if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
    else if (key === "/" && $("[data-search]")) {
      event.preventDefault();
      $("[data-search]").focus();
    }
  }
});

// Of a plan that is wider than the screen, show first the part that needs attention.
const trouble = $(".node:is(.is-in_doubt, .is-failed, .is-running, .is-waiting)")?.getBoundingClientRect();
if (trouble?.right > innerWidth) $(".canvas").scrollLeft = trouble.x + (trouble.width - innerWidth) / 2;

if (!location.hash) follow();
stayLive();
