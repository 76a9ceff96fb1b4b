// The request for a chat's next answer: all that is on screen. And its errors, in a user's terms.

import { Failure } from "./client.js";
import { aboutSetting } from "./settings.js";

const MAX_BODY_BYTES = 64 * 2 ** 20; // the server's limit. Far past it, encoding would kill the tab
const PART = /^messages\[(\d+)\]\.content\[(\d+)\]/;
const MEDIUM = /\b(image|video|audio) (\d+)\b/g;

export class Prompt {
  #model;
  #settings;
  #messages = []; // each with `parts`, which are texts and attachments

  constructor(turns, model, settings) {
    this.#model = model;
    this.#settings = settings;
    if (settings.system.trim()) this.#messages.push({ role: "system", parts: [settings.system] });
    for (const { role, parts } of turns.flatMap((turn) => turn.messages())) {
      // Many templates refuse two questions in a row, so one without an answer joins the next.
      const last = this.#messages.at(-1);
      if (last?.role === role) last.parts.push("\n\n", ...parts);
      else this.#messages.push({ role, parts });
    }
  }

  async body() {
    this.#checkFiles();
    const { temperature, max_completion_tokens: limit, thinking } = this.#settings;
    const message = async ({ role, parts }) => ({ role, content: await this.#content(parts) });
    return {
      model: this.#model.id,
      messages: await Promise.all(this.#messages.map(message)),
      temperature: temperature ? Number(temperature) : null,
      max_completion_tokens: limit ? Number(limit) : null,
      ...(thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } }),
    };
  }

  // The server knows a file only by its place.
  explain({ message, param, code }) {
    if (code === "context_length_exceeded") return `${message}. Shorten it, or start a new chat.`;
    const [, turn, part] = param?.match(PART) ?? [];
    const name = this.#messages[turn]?.parts[part]?.name;
    if (name) return `${name}: ${message.replace(`${param}: `, "")}`;
    const nameOf = (place, kind, number) => {
      const ofKind = this.#attachments.filter((each) => each.kindFor(this.#model) === kind);
      return ofKind[number - 1]?.name ?? place;
    };
    return aboutSetting({ message, param }) ?? message.replace(MEDIUM, nameOf);
  }

  get #attachments() {
    return this.#messages.flatMap(({ parts }) => parts).filter((part) => !isText(part));
  }

  #checkFiles() {
    const problem = this.#attachments.map((each) => each.problemFor(this.#model)).find(Boolean);
    if (problem) throw refusal(`${problem} The model is sent all files of the chat.`);
    const files = this.#attachments.map(({ file }) => file).sort((a, b) => b.size - a.size);
    const most = (MAX_BODY_BYTES * 3) / 4; // in base64
    if (files.reduce((sum, { size }) => sum + size, 0) > most) {
      const size = `${files[0].name} has ${Math.ceil(files[0].size / 2 ** 20)} MiB`;
      throw refusal(`${size}, and a chat's files may have ${most / 2 ** 20} MiB in all.`);
    }
  }

  #content(parts) {
    if (parts.every(isText)) return parts.join("");
    return Promise.all(parts.map((part) => this.#part(part)));
  }

  async #part(part) {
    if (isText(part)) return { type: "text", text: part };
    const [kind, url] = [part.kindFor(this.#model), await dataUrl(part.file)];
    const type = `${kind}_url`;
    return { type, [type]: { url, detail: this.#settings.detail } };
  }
}

const isText = (part) => typeof part === "string";
const refusal = (message) => new Failure(message, { status: 400 });

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(refusal(`${file.name} can no longer be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}
