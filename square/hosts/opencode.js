const RESUBSCRIBE_MS = 1000;
/** `opencode run` does one job, and exits without a word to its plugins. */
const IS_ONE_JOB = process.argv.includes("run");

/**
 * One receiver for each session, but none for a subagent. OpenCode runs a message that was steered into a
 * turn even if the user interrupts, so during a turn a page is held until its tools have returned.
 */
class Sessions {
  #receivers = new Map();
  #running = new Map();

  /** `open(id)` returns a promise of a session's new receiver, or of nothing for a subagent. */
  constructor(open) {
    this.open = open;
  }

  get(id) {
    return this.#receivers.get(id);
  }

  // A hook that throws would stop the user's own prompt, so a failed start is left for the next one.
  attach(id) {
    if (!this.#receivers.has(id)) this.#receivers.set(id, this.open(id).catch(() => void this.#receivers.delete(id)));
    return this.get(id);
  }

  toolStarted(id) {
    this.#running.set(id, (this.#running.get(id) ?? 0) + 1);
  }

  async toolEnded(id, name, input, result, { isInterrupted }) {
    const receiver = await this.get(id);
    receiver?.answered();
    this.#running.set(id, (this.#running.get(id) ?? 1) - 1);
    if (isInterrupted) return;
    await receiver?.usedTool(name, input, result);
    if (this.#running.get(id) <= 0) await receiver?.give();
  }

  async sending(id, texts) {
    this.#running.delete(id);
    (await this.get(id))?.sending(texts);
  }

  async close(id, { end }) {
    const receiver = this.get(id);
    this.#receivers.delete(id);
    await (await receiver)?.close({ end });
  }

  async closeAll({ end }) {
    await Promise.all([...this.#receivers.keys()].map((id) => this.close(id, { end })));
  }
}

/** The plugin as OpenCode 2 loads it. */
async function setup(ctx) {
  if (!ctx.session) return undefined; // OpenCode 1 calls this too.
  const unloading = new AbortController();
  const shared = process.argv.includes("--service");
  const sessions = new Sessions(async (sessionID) => {
    const session = await ctx.session.get({ sessionID });
    if (session.parentID) return undefined;
    const cwd = (session.location ?? ctx.location).directory;
    return new Receiver(
      { channel: "opencode", session: sessionID, cwd, attended: process.argv.includes("serve"), shared, "one-job": IS_ONE_JOB },
      {
        show: (text) => ctx.session.prompt({ sessionID, text, delivery: "steer", resume: true }),
        tellUser: (text) => ctx.session.synthetic?.({ sessionID, text, description: text, resume: false }).catch(() => {}),
      },
    );
  });

  async function react({ type, data }) {
    // Whoever opens a session again can be written to before they have typed anything.
    const receiver = await (type === "session.viewed" ? sessions.attach(data.sessionID) : sessions.get(data?.sessionID));
    if (type === "session.execution.started") receiver?.working({ hold: true });
    if (["session.text.started", "session.tool.called", "session.step.ended"].includes(type)) receiver?.answered();
    if (type === "session.execution.succeeded") receiver?.answered();
    // The service outlives `opencode run`. A say would wake its session with nobody watching.
    const isTurnOver = /^session\.execution\.(succeeded|interrupted|failed)$/.test(type);
    if (isTurnOver && shared && receiver && !(await receiver.hasTerminal())) return sessions.close(data.sessionID, { end: true });
    if (type === "session.execution.succeeded") receiver?.idle();
    if (type === "session.execution.interrupted") data.reason === "user" ? receiver?.cancel() : receiver?.idle();
    if (type === "session.execution.failed") receiver?.unanswered("the run failed before it was shown");
    if (type === "session.deleted") await sessions.close(data.sessionID, { end: true });
  }

  async function follow() {
    while (!unloading.signal.aborted) {
      try {
        for await (const event of ctx.event.subscribe({ signal: unloading.signal })) react(event);
      } catch {
        // OpenCode drops a subscriber that falls behind.
      }
      await new Promise((resolve) => setTimeout(resolve, RESUBSCRIBE_MS).unref());
    }
  }

  await ctx.session.hook("prompt", async ({ sessionID, prompt }) => {
    const receiver = await sessions.attach(sessionID);
    const text = prompt && !receiver?.isOffer(prompt.text) && (await receiver?.prompted());
    if (text) await ctx.session.prompt({ sessionID, text, delivery: "steer", resume: false }).catch(() => receiver.fail("it was refused"));
  });
  await ctx.session.hook("context", async ({ sessionID, messages, system }) => {
    const receiver = await sessions.attach(sessionID);
    await sessions.sending(sessionID, messages.filter(({ role }) => role === "user").flatMap(textsOf));
    // The system prompt outlasts compaction.
    await receiver?.learnNames();
    if (receiver?.names) system?.push({ type: "text", text: receiver.names });
  });
  await ctx.tool?.hook("execute.before", ({ sessionID }) => sessions.toolStarted(sessionID));
  await ctx.tool?.hook("execute.after", ({ sessionID, tool, input, result, status }) =>
    sessions.toolEnded(sessionID, tool, input, result, { isInterrupted: status !== "completed" }),
  );
  follow();

  return async () => {
    unloading.abort();
    await sessions.closeAll({ end: false });
  };
}

/** The plugin as OpenCode 1 loads it. */
async function server({ client, directory }) {
  /** By session: the agent and the model of its user's latest prompt, which a page must not change. */
  const choices = new Map();
  const busy = new Set();
  const sessions = new Sessions(async (id) => {
    if ((await client.session.get({ path: { id } })).data?.parentID) return undefined;
    const request = (text) => ({ path: { id }, body: { ...choices.get(id), parts: [{ type: "text", text }] } });
    const adding = (text) => ({ ...request(text), body: { ...request(text).body, noReply: true }, throwOnError: true });
    return new Receiver(
      { channel: "opencode", session: id, cwd: directory, attended: process.argv.some((word) => word.includes("/tui/")), "one-job": IS_ONE_JOB },
      {
        show: (text) => (busy.has(id) ? client.session.prompt(adding(text)) : client.session.promptAsync({ ...request(text), throwOnError: true })),
        tellUser: (message) => client.tui.showToast({ body: { message, variant: "warning", duration: 60_000 } }),
      },
    );
  });

  /** Whoever opens a session again can be written to before they have typed anything. */
  async function reopen(id) {
    const { data: messages = [] } = await client.session.messages({ path: { id } });
    const latest = messages.findLast(({ info }) => info.role === "user")?.info;
    if (latest && !choices.has(id)) choices.set(id, { agent: latest.agent, model: latest.model, variant: latest.model?.variant });
    await sessions.attach(id);
  }

  return {
    "shell.env": async ({ sessionID }, { env }) => {
      if (sessionID) env.OPENCODE_SESSION_ID = sessionID;
    },
    "chat.message": async ({ sessionID, agent, model, variant }, { message, parts }) => {
      const receiver = await sessions.attach(sessionID);
      if (parts.some((part) => receiver?.isOffer(part.text))) return;
      choices.set(sessionID, { agent, model, variant });
      const text = await receiver?.prompted();
      if (text) parts.push({ id: `${parts.at(-1)?.id ?? "prt_"}s`, sessionID, messageID: message.id, type: "text", text, synthetic: true });
    },
    "experimental.chat.messages.transform": async (_, { messages }) => {
      const prompts = messages.filter(({ info }) => info.role === "user");
      await sessions.sending(prompts[0]?.info.sessionID, prompts.flatMap(({ parts }) => parts.map((part) => part.text)));
    },
    "experimental.chat.system.transform": async ({ sessionID }, { system }) => {
      const receiver = await sessions.get(sessionID);
      await receiver?.learnNames();
      if (receiver?.names) system.push(receiver.names);
    },
    "tool.execute.before": async ({ sessionID }) => sessions.toolStarted(sessionID),
    "tool.execute.after": ({ sessionID, tool, args }, result) =>
      sessions.toolEnded(sessionID, tool, args, result, { isInterrupted: /User aborted the command/.test(result?.output) }),
    event: async ({ event: { type, properties: data } }) => {
      const shown = type === "tui.command.execute" && data.command.match(/^square\.shown\.(.+)/)?.[1];
      if (shown && !sessions.get(shown)) await reopen(shown).catch(() => {});
      const id = data?.sessionID ?? data?.info?.id;
      const receiver = await sessions.get(id);
      if (type === "session.status" && data.status.type !== "idle" && !busy.has(id)) busy.add(id), receiver?.working({ hold: true });
      if (type === "message.part.updated" && data.part.type === "step-finish") receiver?.answered();
      if (type === "message.part.delta") receiver?.answered();
      if (type === "session.error" && busy.delete(id)) {
        await (data.error?.name === "MessageAbortedError" ? receiver?.cancel() : receiver?.unanswered("the run failed before it was shown"));
      }
      if (type === "session.idle" && busy.delete(id)) await receiver?.idle();
      if (type === "session.deleted") await sessions.close(id, { end: true });
    },
    dispose: () => sessions.closeAll({ end: false }),
  };
}

export default { id: "square", setup, server };
