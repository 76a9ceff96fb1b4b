// The files that wait to be sent with the next message.

import { element, preview } from "./views.js";

// Systems that cannot show a format give its files no type.
const UNTYPED_IMAGE = /\.(heic|heif|avif|jp2|ppm|tiff?|webp)$/i;
const UNTYPED_AUDIO = /\.(aac|aiff?|amr|caf|flac|m4a|mka|mkv|ogg|opus|wma)$/i;

export class Tray {
  attachments = [];
  #node;

  constructor(node) {
    this.#node = node;
  }

  // Gives what is wrong with the files that it did not take.
  add(files, modalities) {
    const problems = [];
    for (const file of files) {
      const kind = kindOf(file);
      if (!kind) problems.push(`${file.name} is neither an image nor audio.`);
      else if (!modalities.includes(kind)) problems.push(`This model takes no ${kind} files.`);
      else this.attachments.push({ kind, file, url: URL.createObjectURL(file) });
    }
    this.show(this.attachments);
    return [...new Set(problems)].join(" ");
  }

  show(attachments) {
    this.attachments = attachments;
    this.#node.replaceChildren(...attachments.map((each) => this.#chip(each)));
  }

  #chip(attachment) {
    const remove = Object.assign(element("button", "remove", "×"), { type: "button" });
    remove.ariaLabel = `Remove ${attachment.file.name}`;
    remove.onclick = () => this.show(this.attachments.filter((other) => other !== attachment));
    return element("div", "chip", preview(attachment), remove);
  }
}

export async function contentPart({ kind, file }, detail) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  if (kind === "image") return { type: "image_url", image_url: { url, detail } };
  return { type: "input_audio", input_audio: { data: url.slice(url.lastIndexOf(",") + 1) } };
}

function kindOf({ name, type }) {
  if (type.startsWith("image/") || UNTYPED_IMAGE.test(name)) return "image";
  return /^(audio|video)\//.test(type) || UNTYPED_AUDIO.test(name) ? "audio" : null;
}
