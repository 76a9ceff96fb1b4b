// The files that wait to be sent with the next message.

import { element, preview } from "./views.js";

// Systems that cannot show a format give its files no type.
const UNTYPED_IMAGE = /\.(heic|heif|avif|jp2|ppm|tiff?|webp)$/i;
const UNTYPED_AUDIO = /\.(aac|aiff?|amr|caf|flac|m4a|mka|ogg|opus|wma)$/i;
const UNTYPED_VIDEO = /\.(avi|flv|m2ts|mkv|mov|mts|wmv)$/i;

export class Tray {
  attachments = [];
  #node;

  constructor(node) {
    this.#node = node;
  }

  // Gives what is wrong with the files that it did not take.
  add(files, modalities) {
    const problems = [];
    const others = modalities.includes("video") ? "a video" : "audio";
    for (const file of files) {
      const kind = kindOf(file, modalities);
      if (!kind) problems.push(`${file.name} is neither an image nor ${others}.`);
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
  if (kind === "video") return { type: "video_url", video_url: { url, detail } };
  return { type: "input_audio", input_audio: { data: url.slice(url.lastIndexOf(",") + 1) } };
}

// A model that only hears is given a video's sound.
function kindOf({ name, type }, modalities) {
  if (type.startsWith("image/") || UNTYPED_IMAGE.test(name)) return "image";
  const isVideo = type.startsWith("video/") || UNTYPED_VIDEO.test(name);
  if (isVideo) return modalities.includes("audio") && !modalities.includes("video") ? "audio" : "video";
  return type.startsWith("audio/") || UNTYPED_AUDIO.test(name) ? "audio" : null;
}
