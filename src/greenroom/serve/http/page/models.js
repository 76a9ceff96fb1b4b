// The server's models, and the one that is chosen. The page takes its shape from what that takes.

import { PLURALS } from "./attachments.js";
import { listModels } from "./client.js";
import { element, notify, ui } from "./dom.js";
import { recall, recallChoice, rememberChoice } from "./memory.js";
import { offerSettings } from "./settings.js";

let models = [];

export const takesText = (model) => model.input_modalities.includes("text");
export const modelNamed = (name) => models.find(({ id }) => id === name);
export const chosenModel = () => modelNamed(ui.model.value);

export async function offerModels() {
  const listed = await listModels();
  if (JSON.stringify(listed) === JSON.stringify(models)) return; // a list that is open stays so
  models = listed;
  const inUse = recall("model");
  const chosen = modelNamed(recallChoice("model")) ?? models.find(takesText) ?? models[0];
  if (inUse && !modelNamed(inUse)) notify(`${inUse} is not on the server now; ${chosen.id} is.`);
  ui.model.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  ui.model.value = chosen.id;
  shapePage();
}

function shapePage() {
  const model = chosenModel();
  const forSpeech = !takesText(model);
  const media = model.input_modalities.filter((kind) => kind !== "text");
  const plurals = forSpeech ? "recordings" : media.map((kind) => PLURALS[kind]).join(" or ");
  rememberChoice("model", model.id);
  ui.model.title = model.id;
  ui.greeting.textContent = `What would you like ${forSpeech ? "transcribed" : "to ask"}?`;
  ui.hint.textContent = plurals && `Drop or paste ${plurals} anywhere on this page.`;
  ui.files.accept = [...media, ...(forSpeech ? ["video"] : [])].map((kind) => `${kind}/*`).join();
  ui.attach.hidden = forSpeech || !media.length;
  ui.draft.hidden = forSpeech;
  ui.choose.hidden = !forSpeech;
  offerSettings({ forSpeech });
}

ui.model.addEventListener("change", shapePage);
ui.model.addEventListener("focus", () => offerModels().catch(() => {})); // more may have loaded
