// Loads an installed plugin as Pi or OpenCode would. Each line of input is something that happens in the
// host, and each line of output is something that the plugin asked of it.
import { EventEmitter, on } from "node:events";
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const [host, path] = process.argv.slice(2);
const plugin = (await import(`data:text/javascript,${encodeURIComponent(readFileSync(path, "utf8"))}`)).default;
const handlers = {};
let refusal;

function report(call) {
  console.log(JSON.stringify(call));
  if (refusal) throw new Error(refusal);
}

let context;
if (host === "pi") {
  let session = "session";
  context = { cwd: process.cwd(), sessionManager: { getSessionId: () => session }, isIdle: () => true };
  handlers.switch = ({ id }) => (session = id);
  handlers.start_turn = async (event) => {
    const sections = {};
    report({ ...(await handlers.before_agent_start({ ...event, systemPromptOptions: { sections } })), sections });
  };
  plugin({
    on: (name, handler) => (handlers[name] = handler),
    sendMessage: (message, options) => report({ ...message, ...options }),
  });
} else if (host === "terminal") {
  let route = { type: "home" };
  handlers.route = (next) => (route = next);
  const get = (id) => ({ id, location: { directory: process.cwd() }, time: { created: Date.now() } });
  plugin.setup({ ui: { router: { current: () => route }, tabs: { list: () => [] } }, data: { session: { get, root: (id) => id } } });
} else if (host === "opencode1") {
  await plugin.setup({});
  const session = { get: async () => ({ data: {} }), promptAsync: async (request) => report(request) };
  session.messages = async () => ({ data: [{ info: { role: "user", agent: "plan" } }, { info: { role: "assistant" } }] });
  Object.assign(handlers, await plugin.server({ client: { session }, directory: process.cwd() }));
  handlers.call = async ({ hook, given, output }) => {
    await handlers[hook](given, output);
    report(output);
  };
} else {
  const bus = new EventEmitter();
  const location = { directory: process.cwd() };
  handlers.event = (event) => bus.emit("event", event);
  handlers.unload = await plugin.setup({
    location,
    session: {
      get: async ({ sessionID }) => ({ location, parentID: sessionID === "child" ? "session" : undefined }),
      hook: async (name, handler) => (handlers[name] = handler),
      prompt: async (input) => {
        await handlers.prompt({ sessionID: input.sessionID, prompt: { text: input.text } });
        report(input);
      },
    },
    tool: { hook: async (name, handler) => (handlers[name] = handler) },
    event: {
      async *subscribe({ signal }) {
        for await (const [event] of on(bus, "event", { signal })) yield event;
      },
    },
  });
}

handlers.refuse = ({ why }) => (refusal = why);
for await (const line of createInterface({ input: process.stdin })) {
  const [name, event] = JSON.parse(line);
  await handlers[name](event, context);
}
