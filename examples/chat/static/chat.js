// All that a user, the model or a tool wrote goes into the page as text nodes, never as HTML.
const find = (selector) => document.querySelector(selector);
const [log, input, send, stop, reset] = ["#log", "input", "#send", "#stop", "#reset"].map(find);
const tools = new Map();
let runId = null;

const NOTES = {
  cancelled: "Stopped",
  error: "Something went wrong",
  limited: "The answer met a limit",
  blocked: "That was not allowed",
};

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function signature(call) {
  const written = Object.entries(call.arguments).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return `${call.name}(${written.join(", ")})`;
}

const draw = {
  prompt: ({ text }) => add(log, "div", "prompt", text),
  text: ({ text }) => (log.lastChild?.className === "answer" ? log.lastChild : add(log, "div", "answer")).append(text),
  tool_call(call) {
    tools.set(call.id, add(log, "details", "tool"));
    add(tools.get(call.id), "summary", "", signature(call));
  },
  tool_result({ id, text, is_error }) {
    tools.get(id).classList.add(is_error ? "failed" : "ok");
    add(tools.get(id), "pre", "", text);
  },
  done({ status, pending }) {
    if (pending) askForApproval(pending);
    if (NOTES[status]) add(log, "div", "note", NOTES[status]);
  },
};

function show(name, data) {
  const main = find("main");
  const atBottom = main.scrollHeight - main.scrollTop - main.clientHeight < 80;
  draw[name]?.(data);
  if (atBottom || name === "prompt") main.scrollTop = main.scrollHeight;
}

function askForApproval(pending) {
  const decisions = {};
  for (const call of pending) {
    const card = add(log, "div", "approval");
    add(card, "strong", "", "Needs your approval");
    add(card, "code", "", signature(call));
    for (const [label, approved] of [["Approve", true], ["Decline", false]]) {
      add(card, "button", approved ? "primary" : "", label).onclick = () => {
        decisions[call.id] = approved;
        card.remove();
        if (pending.every(({ id }) => id in decisions)) run({ decisions });
      };
    }
  }
}

async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json", "X-CSRFToken": find("meta[name=csrf-token]").content };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response;
}

// EventSource cannot POST or send a CSRF header, so the stream is read by hand.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const match = block.match(/^event: (\w+)\ndata: ([^\n]*)/);
      if (match) yield [match[1], JSON.parse(match[2])];
    }
  }
}

function setRun(id) {
  runId = id;
  send.hidden = reset.disabled = id !== null;
  stop.hidden = id === null;
}

async function run(turn) {
  setRun(crypto.getRandomValues(new Uint32Array(4)).join("-"));
  let ending = { status: "error" }; // unless the stream gets as far as `done`
  try {
    for await (const [name, data] of readEvents(await post("/chat", { run_id: runId, ...turn }))) {
      if (name === "done") ending = data;
      else show(name, data);
    }
  } catch (error) {
    console.warn(error);
  }
  show("done", ending);
  setRun(null);
}

function ask(text) {
  if (runId || send.disabled || !text.trim()) return;
  input.value = "";
  log.querySelectorAll(".approval").forEach((card) => card.remove()); // a new message abandons them
  show("prompt", { text });
  run({ text });
}

async function load(retries = 5) {
  const { events, unanswered } = await (await fetch("/history", { cache: "no-store" })).json();
  log.replaceChildren();
  for (const [name, data] of events) draw[name](data);
  find("main").scrollTop = log.scrollHeight;
  // A reload can be quicker than the run that it cut short, which saves its text once it has noticed.
  if (unanswered && retries) setTimeout(load, 200, retries - 1);
  else send.disabled = false;
}

find("form").onsubmit = (event) => {
  event.preventDefault();
  ask(input.value);
};
for (const idea of find("#ideas").children) idea.onclick = () => ask(idea.textContent);
stop.onclick = () => post("/stop", { run_id: runId });
reset.onclick = () => post("/reset").then(() => load());
load();
