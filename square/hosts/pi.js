/** Pi loads its extensions anew for each session, so the id of one that was cleared is kept outside. */
const CLEARED = Symbol.for("square.cleared");
/** After these it is the same agent in the same terminal, so it keeps its names. */
const KEEPS_NAMES = ["new", "fork"];

export default function square(pi) {
  let receiver;
  let isInterrupted = false;
  const asMessage = (content) => ({ customType: "square", content, display: false });

  pi.on("session_start", async (event, ctx) => {
    await receiver?.close({ end: false });
    const after = KEEPS_NAMES.includes(event.reason) && globalThis[CLEARED];
    receiver = new Receiver(
      { channel: "pi", session: ctx.sessionManager.getSessionId(), cwd: ctx.cwd, after },
      {
        show: (text) => pi.sendMessage(asMessage(text), { deliverAs: "steer", triggerTurn: true }),
        tellUser: (text) => ctx.ui?.notify(text, "warning"),
      },
    );
  });

  pi.on("before_agent_start", async (event) => {
    isInterrupted = false;
    const page = event.messageType === "custom" ? await receiver?.learnNames() : await receiver?.prompted();
    receiver?.working({ hold: false });
    // The system prompt outlasts compaction.
    if (receiver?.names && event.systemPromptOptions?.sections) event.systemPromptOptions.sections.square = receiver.names;
    return page ? { message: asMessage(page) } : undefined;
  });

  pi.on("message_update", () => receiver?.answered());
  pi.on("message_end", async ({ message }) => {
    if (message.customType === "square") receiver?.sending(textsOf(message));
    if (message.role !== "assistant") return;
    isInterrupted = message.stopReason === "aborted";
    if (isInterrupted) await receiver?.cancel();
    else if (message.stopReason !== "error") receiver?.answered();
  });

  pi.on("tool_result", async ({ toolName, input, content }, ctx) => {
    if (!ctx?.signal?.aborted) await receiver?.usedTool(toolName, input, content);
  });

  // Nothing is queued any more, so a page that has not been answered never will be.
  pi.on("agent_settled", (_event, ctx) => {
    if (ctx.isIdle() && !isInterrupted) receiver?.unanswered("Pi settled without showing it");
  });

  pi.on("session_shutdown", async (event) => {
    const closing = receiver;
    receiver = undefined;
    globalThis[CLEARED] = closing?.options.session;
    await closing?.close({ end: event.reason !== "reload", cleared: KEEPS_NAMES.includes(event.reason) });
  });
}
