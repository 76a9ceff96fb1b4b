// A user's files, and the tray where they wait to be sent.

import { button, element, notify } from "./dom.js";
import { forgetFile, keepFile } from "./memory.js";

// Systems that cannot show a format give its files no type.
const UNTYPED_IMAGE = /\.(heic|heif|avif|jp2|ppm|tiff?|webp)$/i;
const UNTYPED_AUDIO = /\.(aac|aiff?|amr|caf|flac|m4a|mka|ogg|opus|wma)$/i;
const UNTYPED_VIDEO = /\.(avi|flv|m2ts|mkv|mov|mts|wmv)$/i;

export const PLURALS = { image: "images", video: "videos", audio: "audio" };

export class Attachment {
  #url;

  // It has no `file` if the browser has lost that.
  constructor({ id, name, kind }, file) {
    Object.assign(this, { id, name, kind, file });
    this.#url = file && URL.createObjectURL(file);
  }

  static of(file) {
    const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    return new Attachment({ id, name: file.name, kind: kindOf(file) }, file);
  }

  toJSON() {
    return { id: this.id, name: this.name, kind: this.kind };
  }

  async keep() {
    if (!(await keepFile(this.id, this.file))) notify(`A reload will lose ${this.name}.`);
  }

  discard() {
    URL.revokeObjectURL(this.#url);
    forgetFile(this.id);
  }

  // What a model would take it as, if anything. One that only hears is given a video's sound.
  kindFor({ input_modalities: takes }) {
    return [this.kind, this.kind === "video" && "audio"].find((kind) => takes.includes(kind));
  }

  problemFor(model) {
    const { name, kind, file } = this;
    if (!file) return `The browser has not kept ${name}.`;
    if (!kind) return `${name} is not an image, a video or audio.`;
    if (!file.size) return `${name} is empty.`;
    return this.kindFor(model) ? null : `${name}: ${model.id} takes no ${PLURALS[kind]}.`;
  }

  label() {
    return element("span", { className: "file", title: this.name }, this.name);
  }

  // Its name stands in where the browser cannot show it. The server may read it all the same.
  preview() {
    const { name, kind, file } = this;
    if (!file) return this.label();
    const shown =
      kind === "image"
        ? element("img", { alt: name })
        : element(kind, { controls: true, ariaLabel: name });
    shown.onerror = () => shown.replaceWith(this.label());
    return Object.assign(shown, { src: this.#url, title: name });
  }
}

export class Tray {
  attachments = [];
  #node;
  #onRemove;

  constructor(node, onRemove) {
    this.#node = node;
    this.#onRemove = onRemove;
  }

  // Gives what is wrong with the files that it did not take.
  add(files, model) {
    const problems = [];
    for (const attachment of [...files].map(Attachment.of)) {
      const problem = attachment.problemFor(model);
      if (problem) {
        problems.push(problem);
        attachment.discard();
      } else {
        this.attachments.push(attachment);
        attachment.keep();
      }
    }
    this.show(this.attachments);
    return problems.join(" ");
  }

  show(attachments) {
    this.attachments = attachments;
    this.#node.replaceChildren(...attachments.map((each) => this.#chip(each)));
  }

  #chip(attachment) {
    const remove = () => {
      attachment.discard();
      this.show(this.attachments.filter((other) => other !== attachment));
      this.#onRemove();
    };
    const cross = button("×", remove, { className: "remove" });
    cross.ariaLabel = `Remove ${attachment.name}`;
    const shown = attachment.kind === "audio" ? attachment.label() : attachment.preview();
    return element("div", { className: "chip" }, shown, cross);
  }
}

function kindOf({ name, type }) {
  if (type.startsWith("image/") || UNTYPED_IMAGE.test(name)) return "image";
  if (type.startsWith("video/") || UNTYPED_VIDEO.test(name)) return "video";
  return type.startsWith("audio/") || UNTYPED_AUDIO.test(name) ? "audio" : null;
}
