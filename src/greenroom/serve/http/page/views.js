// The turns of a chat. Whatever a user or a model wrote goes in as a text node, never as markup.

const FIXED_STAGES = ["prepare", "prefill", "decode"];
const COLOURS = 3;
const components = []; // as first seen, so that each keeps its colour from answer to answer

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function preview({ kind, file, url }) {
  if (kind === "image") return Object.assign(element("img", ""), { src: url, alt: file.name });
  const player = Object.assign(element(kind, ""), { src: url, controls: true });
  player.ariaLabel = file.name;
  return player;
}

export function question(text, attachments) {
  const files = element("div", "attachments", ...attachments.map(preview));
  return element("article", "question", files, paragraph(text));
}

export class Answer {
  #text = paragraph("");
  #bar = element("div", "bar");
  #legend = element("ul", "legend");
  #note = element("p", "note");
  node = element("article", "answer", this.#text, this.#bar, this.#legend, this.#note);

  constructor() {
    this.node.ariaBusy = "true";
  }

  get text() {
    return this.#text.textContent;
  }

  add(text) {
    if (text) this.#text.append(this.text ? text : text.trimStart());
  }

  showStages(stages) {
    const timed = Object.entries(stages).map(([name, seconds]) => {
      const colour = colourOf(name);
      const part = element("span", colour);
      part.style.flexGrow = seconds * 1e6;
      part.title = `${name}: ${duration(seconds)}`;
      const label = `${name.replaceAll("_", " ")} `;
      return [part, element("li", colour, label, element("b", "", duration(seconds)))];
    });
    this.#bar.replaceChildren(...timed.map(([part]) => part));
    this.#legend.replaceChildren(...timed.map(([, label]) => label));
  }

  say(note) {
    this.#note.textContent = note;
  }

  end(note, { failed = false } = {}) {
    this.say(note);
    this.#note.classList.toggle("failure", failed);
    this.node.ariaBusy = "false";
  }
}

export function summary(usage, stages, finishReason) {
  const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = usage;
  const facts = [
    `${read} tokens read${details.cached_tokens ? ` (${details.cached_tokens} from the cache)` : ""}`,
    `${written} written`,
    stages.decode && `${Math.round((written - 1) / stages.decode)} tokens/s`,
    finishReason === "length" && "cut off at the limit",
  ];
  return facts.filter(Boolean).join(" · ");
}

function colourOf(stage) {
  if (FIXED_STAGES.includes(stage)) return stage;
  if (!components.includes(stage)) components.push(stage);
  return `c${components.indexOf(stage) % COLOURS}`;
}

function paragraph(text) {
  return Object.assign(element("p", "text", text), { dir: "auto" });
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
