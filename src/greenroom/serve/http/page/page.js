// Reaches the server, and ties what a user does to the chat.

import { Chat, focusComposer } from "./chat.js";
import { useKey } from "./client.js";
import { button, notify, ui } from "./dom.js";
import { chosenModel, offerModels } from "./models.js";
import { ON_LEAVING } from "./turn.js";

const chat = new Chat(({ status, code }) => {
  if (status === 401) lock();
  if (code === "model_not_found") offerModels().catch(() => {});
});

async function connect({ ifLocked = "" } = {}) {
  notify("");
  try {
    await offerModels();
  } catch (error) {
    if (error.status !== 401) return notify(error.message, button("Retry", () => connect()));
    notify(ifLocked);
    return lock();
  }
  ui.unlock.hidden = true;
  ui.composer.hidden = false;
  focusComposer();
}

function lock() {
  ui.composer.hidden = true;
  ui.unlock.hidden = false;
  ui.unlock.elements.key.focus();
}

function attach(files) {
  if (ui.composer.hidden) return;
  notify(chat.tray.add(files, chosenModel()));
  (ui.draft.hidden ? ui.send : ui.draft).focus();
}

// Safari ends an input method's composition before the key that ends it, which only its code tells.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

await chat.restore();
addEventListener("beforeunload", () => chat.stop(ON_LEAVING)); // or it would look like an outage
addEventListener("pagehide", () => chat.save());
addEventListener("visibilitychange", () => chat.save()); // a phone drops hidden tabs unannounced

onSubmit(ui.composer, () => chat.send());
onSubmit(ui.settings, () => ui.settings.hidePopover());
onSubmit(ui.unlock, () => {
  useKey(ui.unlock.elements.key.value.replace(/[^!-~]/g, ""));
  ui.unlock.reset();
  connect({ ifLocked: "That is not this server's key." });
});

ui.model.addEventListener("change", () => notify(""));
ui.stop.onclick = () => chat.stop();
ui.attach.onclick = ui.choose.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attach(ui.files.files);
  ui.files.value = "";
};
ui.clear.onclick = () => {
  chat.clear();
  focusComposer();
};
ui.draft.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  if (!event.repeat) chat.send();
};

// A click puts another button in the same place, as Stop for Send, which a second must not press.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("keydown", (event) => {
  const closesSomething = isComposing(event) || ui.settings.matches(":popover-open");
  if (event.key === "Escape" && !closesSomething) chat.stop();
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
