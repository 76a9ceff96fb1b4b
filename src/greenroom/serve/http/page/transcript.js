// One recording, and what is said in it.

import { Failure, transcribe } from "./client.js";
import { button, copyButton, download, element } from "./dom.js";
import { aboutSetting } from "./settings.js";
import { Turn } from "./turn.js";

const FORMATS = { txt: "text", srt: "SRT", vtt: "VTT" };

export class Transcript extends Turn {
  #progress = element("progress", { ariaLabel: `Progress of ${this.#name}` });
  #lines = element("ol", { className: "lines" });
  #copy = copyButton(`the transcript of ${this.#name}`, () => this.#file("txt"));
  #saves = Object.keys(FORMATS).map((format) => [format, this.#saveButton(format)]);

  constructor(saved, onRetry) {
    super(saved, onRetry);
    this.controls.prepend(this.#copy, ...this.#saves.map(([, save]) => save));
    const heading = element("h2", { className: "title" }, this.#name);
    this.body.append(heading, this.#lines, this.#progress);
  }

  // A model that is chosen later can be asked about it.
  messages() {
    const text = this.answer.text.trim();
    return text ? [{ role: "user", parts: [`Transcript of ${this.#name}:\n${text}`] }] : [];
  }

  async fill({ model, settings: { language, prompt } }, watch) {
    const [attachment] = this.attachments;
    const problem = attachment.problemFor(model);
    if (problem) throw new Failure(problem);
    const { file } = attachment;
    const form = { file, model: model.id, language, prompt, "include[]": "subtitles" };
    this.update({ segments: [], note: "Listening" });
    try {
      for await (const event of transcribe(form, watch)) this.#take(event);
    } catch (error) {
      if (!watch.signal.aborted) error.message = aboutSetting(error) ?? this.#named(error);
      throw error;
    }
  }

  draw() {
    const { segments = [], heard, duration, state } = this.answer;
    if (!segments.length) this.#lines.replaceChildren();
    this.#lines.append(...segments.slice(this.#lines.children.length).map((s) => this.#line(s)));
    this.#progress.hidden = !this.isRunning;
    if (duration) this.#progress.value = heard / duration;
    else this.#progress.removeAttribute("value");
    this.#copy.hidden = !this.#file("txt");
    for (const [format, save] of this.#saves) save.hidden = !segments.length || !this.#file(format);
    this.retry.hidden ||= state === "done";
  }

  get #name() {
    return this.attachments[0].name;
  }

  #take({ type, delta, segment, progress: heard, duration, language, subtitles, stages }) {
    const { segments, text } = this.answer;
    if (type === "transcript.text.done") {
      const facts = [clock(duration), segments.length ? languageName(language) : "nobody speaks"];
      return this.update({ subtitles, stages, note: facts.filter(Boolean).join(" · ") });
    }
    if (segment?.text.trim()) segments.push({ start: segment.start, text: segment.text.trim() });
    const note = `Heard ${clock(heard)}${duration ? ` of ${clock(duration)}` : ""}`;
    this.update({ text: text + delta, heard, duration, note });
  }

  #named({ message }) {
    const named = message.replace(/^(file: )?the file\b/, () => this.#name);
    return named === message ? `${this.#name}: ${message}` : named;
  }

  // Subtitles come whole, at the end. The text of a recording that was stopped is there too.
  #file(format) {
    const { segments = [], subtitles } = this.answer;
    if (format !== "txt") return subtitles?.[format];
    return segments.map(({ text }) => `${text}\n`).join("");
  }

  #saveButton(format) {
    const name = `${this.#name.replace(/(?<=.)\.\w+$/, "")}.${format}`;
    const save = () => download(name, this.#file(format));
    return button(`Save ${FORMATS[format]}`, save, { title: name });
  }

  // An hour has a thousand of these, so Tab passes them by. The player has keys of its own.
  #line({ start, text }) {
    const play = () => {
      const player = this.node.querySelector("audio, video");
      if (player) Object.assign(player, { currentTime: start }).play().catch(() => {});
    };
    const time = button(clock(start), play, { title: "Play from here", tabIndex: -1 });
    return element("li", {}, time, element("span", { className: "text", dir: "auto" }, text));
  }
}

function clock(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const parts = [...(hours ? [hours] : []), minutes, Math.floor(seconds % 60)];
  return parts.map((part, at) => String(part).padStart(at ? 2 : 1, "0")).join(":");
}

function languageName(code) {
  try {
    return new Intl.DisplayNames("en", { type: "language" }).of(code);
  } catch {
    return code;
  }
}
