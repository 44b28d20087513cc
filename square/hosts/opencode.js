const RESUBSCRIBE_MS = 1000;

export default {
  id: "square",

  async setup(ctx) {
    /** By session: a promise of its receiver. A subagent has none. */
    const receivers = new Map();
    const unloading = new AbortController();

    async function start(sessionID) {
      const session = await ctx.session.get({ sessionID });
      if (session.parentID) return undefined;
      const folder = (session.location ?? ctx.location).directory;
      return new Receiver("opencode", sessionID, folder, (text) =>
        ctx.session.prompt({ sessionID, text, delivery: "steer", resume: true }),
      );
    }

    // A hook that throws would stop the user's own prompt, so a failed start is left for the next one.
    function attach(sessionID) {
      if (!receivers.has(sessionID)) {
        receivers.set(sessionID, start(sessionID).catch(() => void receivers.delete(sessionID)));
      }
      return receivers.get(sessionID);
    }

    async function react({ type, data }) {
      const receiver = await receivers.get(data?.sessionID);
      if (type === "session.execution.interrupted" && data.reason === "user") receiver?.cancel();
      if (type === "session.execution.failed") receiver?.fail("the run failed before it was shown");
      if (type === "session.deleted" && receivers.delete(data.sessionID)) await receiver?.close({ end: true });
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

    await ctx.session.hook("prompt", async ({ sessionID }) => void (await attach(sessionID)));
    // This sees what is about to go to the model, which is the only proof that a page was shown.
    await ctx.session.hook("context", async ({ sessionID, messages }) => {
      const receiver = await attach(sessionID);
      if (receiver?.offer) receiver.confirm(messages.filter(({ role }) => role === "user").flatMap(textsOf));
    });
    follow();

    return async () => {
      unloading.abort();
      await Promise.all([...receivers.values()].map(async (receiver) => (await receiver)?.close({ end: false })));
    };
  },
};
