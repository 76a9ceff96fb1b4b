// Where an answer's time went: a bar, and its legend.

import { element } from "./dom.js";

const FIXED_STAGES = ["prepare", "prefill", "decode"];
const COLOURS = 3;
const components = []; // as first seen, so that each keeps its colour from answer to answer

export class Stages {
  #bar = element("div", { className: "bar" });
  #legend = element("ul", { className: "legend", ariaLive: "off" });
  node = element("div", {}, this.#bar, this.#legend);

  show(stages = {}) {
    const timed = Object.entries(stages).map(([name, seconds]) => {
      const className = colourOf(name);
      const part = element("span", { className, title: `${name}: ${duration(seconds)}` });
      part.style.flexGrow = seconds * 1e6;
      const label = `${name.replaceAll("_", " ")} `;
      return [part, element("li", { className }, label, element("b", {}, duration(seconds)))];
    });
    this.#bar.replaceChildren(...timed.map(([part]) => part));
    this.#legend.replaceChildren(...timed.map(([, label]) => label));
  }
}

function colourOf(stage) {
  if (FIXED_STAGES.includes(stage)) return stage;
  if (!components.includes(stage)) components.push(stage);
  return `c${components.indexOf(stage) % COLOURS}`;
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
