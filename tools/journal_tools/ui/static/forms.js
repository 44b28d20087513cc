// Sends a form without leaving the page. Nothing that was typed is lost, unless it has been taken.

import { saveDraft } from "./drafts.js";
import { refresh } from "./live.js";
import { close } from "./morph.js";
import { beenInView, follow, forgetViewed } from "./square.js";
import { holdStill } from "./still.js";

let noticeTimer;

function announce(text) {
  const notice = document.querySelector("#notice");
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), 5000);
}

// A form may go soon after its refusal, as when someone else has retried the run first.
let lastFault;

addEventListener("changed", () => {
  if (lastFault?.textContent && !lastFault.isConnected) announce(lastFault.textContent);
  if (!lastFault?.isConnected) lastFault = undefined;
});

async function post(action, fields) {
  try {
    const response = await fetch(action, { method: "POST", headers: { Accept: "application/json" }, body: fields });
    const isJson = response.headers.get("Content-Type") === "application/json";
    return isJson ? await response.json() : { fault: await response.text() };
  } catch {
    return { fault: "The console does not answer: is `journal ui` still running?" };
  }
}

// The speaker may have gone on typing meanwhile.
function clearSaid(form, said) {
  const body = form.elements.body;
  if (body.value.startsWith(said)) body.setRangeText("", 0, said.length, "preserve");
  for (const box of form.querySelectorAll("[type=checkbox]")) box.checked = false;
}

async function send(form, submitter) {
  const isSay = form.matches("#say");
  const fields = new URLSearchParams(new FormData(form, submitter));
  const [said, viewed] = isSay ? [form.elements.body.value, beenInView()] : ["", []];
  for (const id of viewed) fields.append("in-view", id);
  const outcome = await post(form.getAttribute("action"), fields);

  const fault = (lastFault = form.querySelector(".fault[role=alert]"));
  const complaint = outcome.fault ? outcome.fault[0].toUpperCase() + outcome.fault.slice(1) : "";
  if (fault?.checkVisibility()) holdStill(() => (fault.textContent = complaint));
  else if (complaint) announce(complaint);
  if (complaint) return;

  announce(outcome.notice);
  if (isSay) {
    clearSaid(form, said);
    saveDraft(form);
    forgetViewed(viewed);
    history.replaceState(null, "", outcome.address);
  } else if (form.hasAttribute("data-once")) {
    close(form, outcome.notice);
  } else if (!form.closest("[data-stay]")) {
    form.reset();
  }
  form.closest("details")?.removeAttribute("open");
  await refresh({ isAfresh: isSay });
  if (isSay) saveDraft(form);
  if (form.matches("#say, #join")) {
    document.querySelector("#body")?.focus();
    follow();
  }
}

const sending = new WeakSet();

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  send(form, event.submitter).finally(() => sending.delete(form));
});

// The second click of a double click would land on whatever button the first has brought to that place.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());

// To type into an optional group is to give it.
addEventListener(
  "input",
  ({ target }) => {
    if (target.type === "checkbox" && !target.checked) return;
    for (let fields = target; (fields = fields.parentElement.closest(".group > .fields")); ) {
      fields.parentElement.querySelector(".check input").checked = true;
    }
  },
  { capture: true },
);
