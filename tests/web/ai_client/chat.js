// Drives the class beneath `useChat` against a URL, and prints the state that React would draw.
// Usage: node chat.js URL [stop | approve | decline]
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

const [api, action] = process.argv.slice(2);

const state = {
  status: "ready",
  messages: [],
  snapshot: (value) => structuredClone(value),
  pushMessage: (message) => state.replaceMessage(state.messages.length, message),
  popMessage: () => state.messages.pop(),
  replaceMessage(index, message) {
    state.messages[index] = structuredClone(message);
    if (action === "stop" && message.role === "assistant" && message.parts.some((part) => part.text)) chat.stop();
  },
};

const chat = new (class extends AbstractChat {})({ state, transport: new DefaultChatTransport({ api }) });
await chat.sendMessage({ text: "Hi" });

if (action === "approve" || action === "decline") {
  for (const part of chat.lastMessage.parts.filter((each) => each.state === "approval-requested")) {
    await chat.addToolApprovalResponse({ id: part.approval.id, approved: action === "approve", reason: "Not today" });
  }
  if (lastAssistantMessageIsCompleteWithApprovalResponses(state)) await chat.sendMessage();
}
console.log(JSON.stringify({ status: state.status, error: state.error?.message, messages: state.messages }));
