// Drives the class beneath `useChat` against a URL, and prints the state that React would draw.
// Usage: node chat.js URL [send | stop | approve | decline | regenerate | regenerate-first | edit | reload | resume]...
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  validateUIMessages,
} from "ai";

const [api, ...actions] = process.argv.slice(2);
let chat, stopsAtFirstText, sent = 0;

function openPage(messages) {
  const state = {
    status: "ready",
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    popMessage: () => state.messages.pop(),
    replaceMessage(index, message) {
      state.messages[index] = structuredClone(message);
      if (stopsAtFirstText && message.role === "assistant" && message.parts.some((part) => part.text)) chat.stop();
    },
  };
  chat = new (class extends AbstractChat {})({ state, transport: new DefaultChatTransport({ api }) });
}

async function decide(approved) {
  for (const part of chat.lastMessage.parts.filter((each) => each.state === "approval-requested")) {
    await chat.addToolApprovalResponse({ id: part.approval.id, approved, reason: "Not today" });
  }
  if (lastAssistantMessageIsCompleteWithApprovalResponses(chat)) await chat.sendMessage();
}

const steps = {
  send: () => chat.sendMessage({ text: `Q${++sent}` }),
  stop() {
    stopsAtFirstText = true;
    return steps.send().finally(() => (stopsAtFirstText = false));
  },
  approve: () => decide(true),
  decline: () => decide(false),
  regenerate: () => chat.regenerate(),
  "regenerate-first": () => chat.regenerate({ messageId: chat.messages[1].id }),
  edit: () => chat.sendMessage({ text: "Edited", messageId: chat.messages[0].id }),
  reload: async () => openPage(await validateUIMessages({ messages: await (await fetch(`${api}/history`)).json() })),
  resume: () => chat.resumeStream(),
};

openPage([]);
for (const action of actions) await steps[action]();
console.log(JSON.stringify({ status: chat.status, error: chat.error?.message, messages: chat.messages }));
