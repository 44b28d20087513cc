import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const FIRST_RESTART_MS = 1000;
const LONGEST_RESTART_MS = 60_000;
const EXIT_GRACE_MS = 3000;
/** A prompt waits no longer than this for the receiver. */
const ANSWER_MS = 10_000;
const LONGEST_COMMAND = 8000;

/** Starts one of the square's commands for a session, with the options that have a value. */
function startSquare(command, options) {
  const given = Object.entries(options).filter(([, value]) => value);
  const words = given.map(([name, value]) => (value === true ? `--${name}` : `--${name}=${value}`));
  const child = spawn(COMMAND[0], [...COMMAND.slice(1), command, ...words], { stdio: ["pipe", "pipe", "ignore"] });
  // Either error is followed by `close`.
  child.on("error", () => {});
  child.stdin.on("error", () => {});
  return child;
}

/**
 * Keeps one session's `square receive` running. Each page that it offers is given to the host by
 * `show(text)`, is then sent to the model, and counts as shown once the model has answered.
 */
class Receiver {
  /** What tells the agent its names. */
  names = "";
  #offer;
  #holds = new Set();
  #questions = [];
  #child;
  #timer;
  #isClosed = false;
  #restartMs = FIRST_RESTART_MS;

  constructor(options, { show, tellUser }) {
    Object.assign(this, { options, show, tellUser });
    this.#start();
  }

  /** Whether this text is the page on offer, and not a person's prompt. */
  isOffer(text) {
    return Boolean(this.#offer && text?.includes(this.#offer.text));
  }

  /** A person has given a prompt. Returns the page that should go with it, if any. */
  async prompted() {
    this.#holds.add("prompt");
    await this.#ask({ type: "prompt" });
    this.#holds.delete("prompt");
    return this.#take();
  }

  /** Brings `names` up to date. */
  async learnNames() {
    await this.#ask();
  }

  /** Whether a terminal has opened the session. If the receiver cannot say, it is taken that one has. */
  async hasTerminal() {
    return (await this.#ask()).terminal !== false;
  }

  /** A turn has begun. With `hold`, pages wait for `give` or for its end. */
  working({ hold }) {
    if (hold) this.#holds.add("turn");
    this.#send({ type: "working" });
  }

  /** A request with these texts is on its way to the model. */
  sending(texts) {
    if (texts.some((text) => this.isOffer(text))) this.#offer.isSent = true;
  }

  /** The model has begun to answer its latest request. */
  answered() {
    if (this.#offer?.isSent) this.#settle({ type: "shown" });
  }

  async usedTool(name, input, result) {
    const command = String(input?.command ?? "").slice(0, LONGEST_COMMAND).toWellFormed();
    const output = JSON.stringify(result)?.match(/square-ticket-\w{1,64}/)?.[0];
    // Both hosts can call an MCP server's tools from a script.
    if (/square[._]/.test(input?.code)) name = "square";
    await this.#ask({ type: "tool", name, command, background: input?.background === true, output });
  }

  /** Gives the host the page on offer, unless it has it. */
  async give() {
    const text = this.#take();
    try {
      if (text) await this.show(text);
    } catch (error) {
      this.fail(String(error?.message ?? error));
    }
  }

  /** The turn is over. */
  async idle() {
    this.#holds.delete("turn");
    const answer = this.#ask({ type: "idle" });
    if (!this.#holds.size) this.give();
    const { notice } = await answer;
    if (notice) this.tellUser(notice);
  }

  /** The turn is over, and a page that the host has will get no answer. */
  async unanswered(why) {
    // Offering it again by ourselves would only put more copies in the conversation.
    if (this.#offer?.isSent) return this.cancel();
    if (this.#offer?.isGiven) this.fail(why);
    return this.idle();
  }

  /** The turn was interrupted. What has been said so far waits for the next prompt. */
  async cancel() {
    this.#offer = undefined;
    this.#holds.delete("turn");
    // A page from before the interrupt may be on its way here.
    this.#holds.add("cancel");
    await this.#ask({ type: "cancel" }, ({ offer }) => {
      if (this.#offer?.id !== offer) this.#offer = undefined;
    });
    this.#holds.delete("cancel");
    if (!this.#holds.size) await this.give();
  }

  fail(message) {
    if (this.#offer) this.#settle({ type: "failed", message: message.slice(0, 1000).toWellFormed() });
  }

  /** Stops receiving. With `end`, the session gives up its names. */
  async close({ end, cleared = false }) {
    this.#isClosed = true;
    clearTimeout(this.#timer);
    const child = this.#child;
    if (!child) return;
    if (end) this.#send({ type: "end", cleared });
    child.stdin.end();
    const timer = setTimeout(() => child.kill(), EXIT_GRACE_MS);
    await new Promise((resolve) => child.once("close", resolve));
    clearTimeout(timer);
  }

  #start() {
    const child = startSquare("receive", this.options);
    this.#child = child;
    child.on("close", () => {
      this.#child = this.#offer = undefined;
      for (const resolve of this.#questions.splice(0)) resolve({});
      if (this.#isClosed) return;
      this.#timer = setTimeout(() => this.#start(), this.#restartMs).unref();
      this.#restartMs = Math.min(2 * this.#restartMs, LONGEST_RESTART_MS);
    });
    createInterface({ input: child.stdout }).on("line", (line) => this.#read(line));
  }

  #read(line) {
    let message;
    try {
      message = JSON.parse(line);
    } catch {
      return;
    }
    if (message.type === "answer") {
      this.names = message.names ?? this.names;
      this.#questions.shift()?.(message);
    } else if (message.type === "mail" && !this.#isClosed) {
      this.#offer = message;
      if (!this.#holds.size) this.give();
    }
  }

  /**
   * Sends a line, and waits until the receiver has dealt with it. `onAnswer` is called before the next line is read,
   * whereas code that awaits the answer may find that several more have been.
   */
  #ask(message, onAnswer) {
    if (!this.#child) return Promise.resolve({});
    if (message) this.#send(message);
    this.#send({ type: "ask" });
    return new Promise((resolve) => {
      const settle = (answer) => {
        clearTimeout(timer);
        onAnswer?.(answer);
        resolve(answer);
      };
      const timer = setTimeout(settle, ANSWER_MS, {}).unref();
      this.#questions.push(settle);
    });
  }

  #take() {
    if (!this.#offer || this.#offer.isGiven) return undefined;
    this.#offer.isGiven = true;
    return this.#offer.text;
  }

  #settle(verdict) {
    this.#send({ ...verdict, id: this.#offer.id });
    this.#offer = undefined;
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
