// Changes a page into a fresh copy of itself, and touches only the nodes that differ.
//
// A node with `data-keep` is left as it is. One with `data-stay` is something to decide on: it is never
// removed, since the next would slide into its place, and is closed instead.

// An input named "id" hides its form's own `id`.
export const idOf = (node) => node.getAttribute?.("id") ?? "";
const keyOf = (node) => `${node.nodeName}#${idOf(node)}`;
const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;
const SET_HERE = ["open", "style"];

export function close(card, words) {
  if (card.hasAttribute("data-closed")) return;
  card.setAttribute("data-closed", "");
  for (const fieldset of card.querySelectorAll("fieldset")) fieldset.disabled = true;
  card.querySelector(".standing").textContent = words;
}

export function morph(old, fresh, page = fresh.ownerDocument) {
  if (!isElement(old)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (!SET_HERE.includes(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }

  // Children pair up by id, and otherwise in order among those of their kind.
  const spare = Map.groupBy([...old.childNodes], keyOf);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  const staying = new Set();
  for (const unpaired of [...spare.values()].flat()) {
    if (unpaired.hasAttribute?.("data-stay")) staying.add(unpaired);
    else unpaired.remove();
  }
  for (const card of staying) {
    const note = page.querySelector(`[data-closes="${CSS.escape(card.dataset.about)}"]`);
    close(card, note?.textContent ?? "No longer open");
  }
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    // Moving an element would take its focus, so the white space around it moves instead.
    while (next && (staying.has(next) || (isElement(child) && !isElement(next)))) {
      const passed = next;
      next = next.nextSibling;
      if (!staying.has(passed)) passed.remove();
    }
    if (kept) morph(kept, child, page);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}
