// Keeps what the reader is about to press, or is reading, where it is on the screen.

const topOf = (element) => element.getBoundingClientRect().top;

export function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight && bottom > top;
}

const firstInView = (selector) => [...document.querySelectorAll(selector)].find(isInView);

// A mouse shows what it is about to press. A finger does not, so whatever is `touchable` and in view counts.
export function isAimingAt(pointable, touchable = pointable) {
  if (matchMedia("(pointer: coarse)").matches) return Boolean(firstInView(touchable));
  return Boolean(document.querySelector(`${pointable}:hover`));
}

const POINTED = "[data-stay]:hover, [data-stay] :hover, :is(a, button, summary):is([data-item], [data-item] *):hover";

function decisionAtHand() {
  const pointed = [...document.querySelectorAll(POINTED)].at(-1);
  return pointed ?? firstInView("[data-stay]:focus-within") ?? firstInView("[data-stay]:not([data-closed])");
}

export function holdStill(change) {
  const decision = decisionAtHand();
  const card = decision?.closest("[data-stay]");
  const readings = scrollY > 0 ? [...document.querySelectorAll("[data-item]")].filter(isInView) : [];
  const anchors = [decision, card, ...readings].filter(Boolean).map((element) => [element, topOf(element)]);
  change();
  const [anchor, top] = anchors.find(([element]) => element.isConnected) ?? [];
  if (!anchor) return;
  scrollBy(0, topOf(anchor) - top);
  // The page may be too short to scroll that far, or be at its top already.
  const left = Math.round(topOf(anchor) - top);
  if (!card || !left) return;
  if (left > 0) {
    document.body.style.minHeight = `${scrollY + innerHeight + left}px`;
    scrollBy(0, left);
  } else {
    card.style.marginTop = `${(parseFloat(card.style.marginTop) || 0) - left}px`;
  }
}

export function removePadding() {
  for (const padded of document.querySelectorAll("body, [data-stay]")) padded.removeAttribute("style");
}
