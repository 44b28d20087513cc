export default function square(pi) {
  let receiver;

  pi.on("session_start", async (_event, ctx) => {
    await receiver?.close({ end: false });
    receiver = new Receiver("pi", ctx.sessionManager.getSessionId(), ctx.cwd, (content) =>
      pi.sendMessage({ customType: "square", content, display: false }, { deliverAs: "steer", triggerTurn: true }),
    );
  });

  pi.on("message_end", ({ message }) => {
    if (message.customType === "square") receiver?.confirm(textsOf(message));
    if (message.role === "assistant" && message.stopReason === "aborted") receiver?.cancel();
  });

  // Nothing is queued any more, so a page that has not appeared never will.
  pi.on("agent_settled", (_event, ctx) => {
    if (ctx.isIdle()) receiver?.fail("Pi settled without showing it");
  });

  pi.on("session_shutdown", async (event) => {
    const closing = receiver;
    receiver = undefined;
    await closing?.close({ end: event.reason !== "reload" });
  });
}
