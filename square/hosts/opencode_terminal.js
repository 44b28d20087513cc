const POLL_MS = 250;

/**
 * OpenCode's server goes on with a session that no terminal shows. So each terminal runs `square attend`
 * for the sessions that it shows, and their names are away from the moment that it stops.
 *
 * `current()` returns the session on the screen: its id and folder, null at the start page, or nothing.
 */
function attendSessions(current, isInATab, onShown) {
  const attended = new Map();
  let shown;
  let cleared;

  function leave(id, how = "") {
    attended.get(id)?.stdin.end(`${how}\n`);
    attended.delete(id);
  }

  function look() {
    const session = current();
    if (session === undefined) return;
    if (session === null && shown) {
      cleared = { id: shown, at: Date.now() };
      leave(shown, "cleared");
    }
    shown = session?.id;
    if (session && !attended.has(shown)) {
      const after = cleared && session.time.created >= cleared.at - POLL_MS && cleared.id;
      attended.set(shown, startSquare("attend", { channel: "opencode", session: shown, cwd: session.folder, after }));
      cleared = undefined;
      onShown?.(shown);
    }
    for (const id of attended.keys()) if (id !== shown && !isInATab(id)) leave(id);
  }

  const timer = setInterval(look, POLL_MS);
  return () => {
    clearInterval(timer);
    for (const id of attended.keys()) leave(id);
  };
}

export default {
  id: "square-terminal",

  /** As OpenCode 2 loads it. */
  setup({ ui, data }) {
    function current() {
      const route = ui.router.current();
      const session = route.type === "session" && data.session.get(data.session.root(route.sessionID));
      if (session) return { ...session, folder: session.location.directory };
      return route.type === "home" ? null : undefined;
    }
    return attendSessions(current, (id) => ui.tabs.list().some((tab) => tab.sessionID === id));
  },

  /** As OpenCode 1 loads it. */
  async tui({ client, route, state, lifecycle }) {
    function current() {
      const session = route.current.name === "session" && state.session.get(route.current.params.sessionID);
      if (session && !session.parentID) return { ...session, folder: session.directory };
      return route.current.name === "home" ? null : undefined;
    }
    // This version's server has no event for a session being shown. No terminal knows this command.
    const tellServer = (id) => client.tui.publish({ body: { type: "tui.command.execute", properties: { command: `square.shown.${id}` } } }).catch(() => {});
    lifecycle.onDispose(attendSessions(current, () => false, tellServer));
  },
};
