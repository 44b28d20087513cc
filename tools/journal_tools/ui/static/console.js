// Starts the page's script, and follows its links. Every link and form also works without it.

import "./forms.js";
import "./keys.js";
import { draftedReply, restoreDrafts, saveDraft } from "./drafts.js";
import { refresh, stayLive } from "./live.js";
import { follow, toEnd } from "./square.js";

const $ = (selector) => document.querySelector(selector);

async function goTo(address) {
  history.pushState(history.state, "", address);
  await refresh({ isAfresh: address.hash !== "#body" });
  if ($("#say")) saveDraft($("#say"));
  const target = document.getElementById(address.hash.slice(1));
  if (target) target.scrollIntoView({ block: "nearest" });
  else if (address.searchParams.has("before") || $("[data-follow]")) toEnd();
  else scrollTo(0, 0);
  target?.focus({ preventScroll: true });
}

// A status chip keeps what has been chosen in the filters, even if that was never sent.
function withFilters(address) {
  const fields = new FormData($("#filters"));
  fields.set("status", address.searchParams.get("status") ?? "");
  return `runs?${new URLSearchParams([...fields].filter(([, value]) => value))}`;
}

// A link to another view of this run or square changes the page in place.
addEventListener("click", (event) => {
  const link = event.target.closest("main a[href]");
  const href = link?.getAttribute("href");
  if (!href || href.startsWith("#")) return;
  const [from, to] = [new URL(location.href), new URL(href, location.href)];
  if (link.closest("[data-filters]")) link.setAttribute("href", withFilters(to));
  if (event.metaKey || event.ctrlKey || event.shiftKey || event.altKey || link.hasAttribute("target")) return;
  const isSamePage = to.pathname === from.pathname && to.searchParams.get("id") === from.searchParams.get("id");
  if (isSamePage && (to.hash || $("#talk"))) {
    event.preventDefault();
    goTo(to);
  }
});
addEventListener("popstate", () => refresh());

// The server writes every time, also those within a sentence, so it is told the reader's zone.
const zone = encodeURIComponent(Intl.DateTimeFormat().resolvedOptions().timeZone);
document.cookie = `zone=${zone}; path=${new URL(".", location.href).pathname}; samesite=strict`;

// Of a plan that is wider than the screen, show first the part that needs attention.
const UNSETTLED = ".is-in_doubt, .is-failed, .is-interrupted, .is-running, .is-waiting";
const trouble = $(`.node:is(${UNSETTLED})`)?.getBoundingClientRect();
if (trouble?.right > innerWidth) $(".canvas").scrollLeft = trouble.x + (trouble.width - innerWidth) / 2;

restoreDrafts();
const address = new URL(location.href);
if (draftedReply() && !address.searchParams.has("reply")) {
  address.searchParams.set("reply", draftedReply());
  history.replaceState(history.state, "", address);
}
if (!location.hash) follow();
stayLive();
