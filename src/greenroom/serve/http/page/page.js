// A chat with the served model. A model that takes no text transcribes instead.

import { chat, describeModel, transcribe, useKey } from "./client.js";
import { Tray, contentPart } from "./tray.js";
import { Answer, question, summary } from "./views.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const scroller = document.querySelector("main");
const tray = new Tray(ui.tray);

let model = null;
let history = [];
let running = null; // the AbortController of the answer under way

const takesText = () => model.input_modalities.includes("text");

async function connect() {
  try {
    model = await describeModel();
  } catch (error) {
    if (error.status === 401) lock();
    else ui.notice.textContent = `The server cannot be reached: ${error.message}`;
    return false;
  }
  const media = model.input_modalities.filter((kind) => kind !== "text");
  const plurals = media.map((kind) => (kind === "audio" ? kind : `${kind}s`)).join(" or ");
  ui.model.textContent = model.id;
  ui.hint.textContent = media.length ? `Drop or paste ${plurals} anywhere on this page.` : "";
  ui.files.accept = media.map((kind) => `${kind}/*`).join();
  ui.attach.hidden = !media.length;
  if (!takesText()) {
    ui.welcome.firstElementChild.textContent = "What would you like transcribed?";
    Object.assign(ui.draft, { readOnly: true, placeholder: "Attach a recording" });
    ui["open-settings"].hidden = true;
  }
  ui.notice.textContent = "";
  ui.unlock.hidden = true;
  ui.composer.hidden = false;
  ui.draft.focus();
  return true;
}

function lock() {
  ui.composer.hidden = true;
  ui.unlock.hidden = false;
  ui.unlock.elements.key.focus();
}

async function send() {
  const text = ui.draft.value.trim();
  const { attachments } = tray;
  if (running || !(text || attachments.length)) return;
  ui.draft.value = ui.notice.textContent = "";
  tray.show([]);
  setRunning(new AbortController());

  const asked = question(text, attachments);
  const answer = new Answer();
  ui.turns.append(asked, answer.node);
  scroller.scrollTop = 0; // its end, as it runs in reverse to follow a growing answer
  try {
    await (takesText() ? converse(text, attachments, answer) : listen(attachments, answer));
  } catch (error) {
    if (running.signal.aborted) return answer.end("Stopped");
    answer.end(error.message, { failed: true });
    if (!answer.text) {
      // The model will not see this question, so it leaves the chat and can be sent again.
      asked.remove();
      ui.draft.value = [text, ui.draft.value].filter(Boolean).join("\n\n");
      tray.show([...attachments, ...tray.attachments]);
    }
    if (error.status === 401) lock();
  } finally {
    setRunning(null);
  }
}

async function converse(text, attachments, answer) {
  const { system, temperature, maxTokens, detail } = Object.fromEntries(new FormData(ui.settings));
  const earlier = history; // "New chat" replaces it, and must not get this turn
  const parts = await Promise.all(attachments.map((each) => contentPart(each, detail)));
  const asked = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const opening = system ? [{ role: "system", content: system }] : [];
  const body = {
    model: model.id,
    messages: [...opening, ...alternating([...earlier, asked])],
    temperature: temperature ? Number(temperature) : null,
    max_completion_tokens: maxTokens ? Number(maxTokens) : null,
  };

  let finishReason = null;
  let isComplete = false;
  try {
    for await (const { choices, progress, stages, usage } of chat(body, running.signal)) {
      finishReason ??= choices[0]?.finish_reason;
      answer.add(choices[0]?.delta.content ?? "");
      answer.showStages(stages);
      answer.say(progress ? `Encoding: ${progress[0]} of ${progress[1]}` : "");
      if (usage) answer.end(summary(usage, stages, finishReason));
    }
    isComplete = true;
  } finally {
    const isAnswered = answer.text || isComplete;
    if (isAnswered || running.signal.aborted) earlier.push(asked);
    if (isAnswered) earlier.push({ role: "assistant", content: answer.text });
  }
}

// Many templates refuse two questions in a row, so one that was stopped joins the next.
function alternating(messages) {
  const joined = [];
  for (const { role, content } of messages) {
    const last = joined.at(-1);
    if (last?.role !== role) joined.push({ role, content });
    else last.content = joinedContent(last.content, "\n\n", content);
  }
  return joined;
}

function joinedContent(...contents) {
  if (!contents.some(Array.isArray)) return contents.join("");
  return contents.flatMap((each) => (Array.isArray(each) ? each : { type: "text", text: each }));
}

async function listen(attachments, answer) {
  const total = {};
  for (const { file } of attachments) {
    const { text, stages } = await transcribe(file, running.signal);
    for (const name in stages) total[name] = (total[name] ?? 0) + stages[name];
    answer.add(`\n\n${text}`);
    answer.showStages(total);
  }
  answer.end(answer.text ? "" : "Nobody speaks in this recording");
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
}

function attach(files) {
  if (model) ui.notice.textContent = tray.add(files, model.input_modalities);
  ui.draft.focus();
}

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit(ui.composer, send);
onSubmit(ui.settings, () => ui.settings.hidePopover());
onSubmit(ui.unlock, async () => {
  useKey(ui.unlock.elements.key.value.replace(/[^!-~]/g, ""));
  ui.unlock.reset();
  ui.notice.textContent = "";
  if (!(await connect())) ui.notice.textContent ||= "That is not this server's key.";
});

ui.stop.onclick = () => running?.abort();
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attach(ui.files.files);
  ui.files.value = "";
};
ui.clear.onclick = () => {
  running?.abort();
  history = [];
  ui.turns.replaceChildren();
  ui.draft.focus();
};
ui.draft.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !ui.settings.matches(":popover-open")) running?.abort();
});
addEventListener("paste", (event) => {
  // A spreadsheet's cells come as text and as a picture of them.
  const { files, types } = event.clipboardData;
  const isDocument = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isDocument) return;
  event.preventDefault();
  attach(files);
});
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});

connect();
