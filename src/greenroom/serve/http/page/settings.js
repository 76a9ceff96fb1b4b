// The form of settings. A field has the name of the parameter that it sets, where there is one.

import { ui } from "./dom.js";
import { recallChoice, rememberChoice } from "./memory.js";

const fields = [...ui.settings.elements].filter((field) => field.name);

const kept = recallChoice("settings") ?? {};
for (const field of fields) field.value = kept[field.name] ?? field.value;
ui.settings.oninput = noteSettings;
noteSettings();

function noteSettings() {
  const settings = readSettings();
  rememberChoice("settings", settings);
  ui.system.textContent = settings.system.trim(); // the model sees it, so it heads the chat
}

export function readSettings() {
  return Object.fromEntries(fields.map(({ name, value }) => [name, value]));
}

export function offerSettings({ forSpeech }) {
  ui.system.hidden = ui.chatSettings.hidden = ui.chatSettings.disabled = forSpeech;
  ui.speechSettings.hidden = ui.speechSettings.disabled = !forSpeech;
}

// The server's message, with the setting named as the form names it. Nothing if it is about none.
export function aboutSetting({ message, param }) {
  const label = fields.find(({ name }) => name === param)?.labels[0].firstChild.data.trim();
  return label && `${label}: ${message.replace(`${param}: `, "")}`;
}

// Opens the form at a field that is wrong, if there is one, and says why.
export function showWrongSetting() {
  const wrong = fields.find((field) => !field.checkValidity());
  if (!wrong) return "";
  ui.settings.showPopover();
  wrong.focus();
  return aboutSetting({ param: wrong.name, message: wrong.validationMessage });
}
