import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const FIRST_RESTART_MS = 1000;
const LONGEST_RESTART_MS = 60_000;
const FAREWELL_MS = 3000;

/** Keeps one session's `square receive` running, and calls `onMail(text)` with each page that it offers. */
class Receiver {
  /** The page that the host has been given and has not confirmed. */
  offer;
  #child;
  #timer;
  #isClosed = false;
  #restartMs = FIRST_RESTART_MS;

  constructor(channel, sessionId, folder, onMail) {
    this.arguments = ["receive", `--channel=${channel}`, `--session=${sessionId}`, `--cwd=${folder}`];
    this.onMail = onMail;
    this.#start();
  }

  /** Confirms the offer if one of these texts holds it. */
  confirm(texts) {
    if (this.offer && texts.some((text) => text?.includes(this.offer.text))) this.#settle({ type: "shown" });
  }

  fail(message) {
    if (this.offer) this.#settle({ type: "failed", message: message.slice(0, 1000).toWellFormed() });
  }

  cancel() {
    this.offer = undefined;
    this.#send({ type: "cancel" });
  }

  /** Stops receiving. With `end`, the session's names leave their squares. */
  async close({ end }) {
    this.#isClosed = true;
    clearTimeout(this.#timer);
    const child = this.#child;
    if (!child) return;
    if (end) this.#send({ type: "end" });
    child.stdin.end();
    const timer = setTimeout(() => child.kill(), FAREWELL_MS);
    await new Promise((resolve) => child.once("close", resolve));
    clearTimeout(timer);
  }

  #start() {
    const child = spawn(COMMAND[0], [...COMMAND.slice(1), ...this.arguments], { stdio: ["pipe", "pipe", "ignore"] });
    this.#child = child;
    // Either error is followed by `close`, which deals with it.
    child.on("error", () => {});
    child.stdin.on("error", () => {});
    child.on("close", () => {
      this.#child = this.offer = undefined;
      if (this.#isClosed) return;
      this.#timer = setTimeout(() => this.#start(), this.#restartMs).unref();
      this.#restartMs = Math.min(2 * this.#restartMs, LONGEST_RESTART_MS);
    });
    createInterface({ input: child.stdout }).on("line", (line) => this.#read(line));
  }

  async #read(line) {
    try {
      const message = JSON.parse(line);
      if (message.type !== "mail" || this.#isClosed) return;
      this.offer = message;
      await this.onMail(message.text);
    } catch (error) {
      this.fail(String(error?.message ?? error));
    }
  }

  #settle(verdict) {
    this.#send({ ...verdict, id: this.offer.id });
    this.offer = undefined;
    this.#restartMs = FIRST_RESTART_MS;
  }

  #send(message) {
    this.#child?.stdin.write(`${JSON.stringify(message)}\n`);
  }
}

/** Returns the texts in a message's content, which is a string or a list of parts. */
function textsOf(message) {
  const content = message?.content ?? [];
  return typeof content === "string" ? [content] : content.map((part) => part.text);
}
