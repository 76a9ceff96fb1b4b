// What a user sent, and what came of it. `answer` is plain data, which is all that is drawn, kept
// over a reload and shown to the model, so that the three cannot differ.
//
// A kind of turn gives `fill` to get the answer, `draw` to show it, and `messages` for the model.

import { button, element } from "./dom.js";
import { Stages } from "./stages.js";

export const ON_LEAVING = "Stopped by a reload";
const IDLE_SHARE = 5; // of the time that drawing took, before a growing answer is drawn again

export class Turn {
  body = element("div");
  controls = element("div", { className: "controls" });
  #stages = new Stages();
  #note = element("p", { className: "note", ariaLive: "off" });
  #problem = element("p", { className: "failure", role: "alert" });
  #run = null; // an AbortController
  #drawing = null;
  #drawMs = 0;

  // `onRetry` is given the turn.
  constructor({ text = "", attachments, answer }, onRetry) {
    Object.assign(this, { text, attachments, answer });
    if (this.isRunning) Object.assign(answer, stopped(ON_LEAVING));
    this.retry = button("Retry", () => onRetry(this));
    this.controls.append(this.retry);

    const previews = attachments.map((each) => each.preview());
    const files = element("div", { className: "attachments" }, ...previews);
    const words = element("p", { className: "text", dir: "auto" }, text);
    const question = element("article", { className: "question", ariaLabel: "You" }, files, words);
    const foot = element("div", { className: "foot" }, this.#note, this.controls);
    this.card = element("article", { className: "answer" }, this.body, this.#stages.node, foot);
    this.node = element("div", { className: "turn" }, question, this.card);
  }

  get isRunning() {
    return this.answer?.state === "running";
  }

  toJSON() {
    const { text, attachments, answer } = this;
    return { kind: this.constructor.name, text, attachments, answer };
  }

  // Gives the error, if it fails. It starts `after` a promise, and `turns` are the chat so far.
  async run({ model, settings, turns, after }) {
    this.stop();
    const { signal } = (this.#run = new AbortController());
    const onStall = (problem) => signal.aborted || this.#set({ problem });
    this.answer = { model: model.id, state: "running", text: "", note: after ? "Waiting" : "" };
    this.show();
    try {
      await after;
      signal.throwIfAborted();
      await this.fill({ model, settings, turns }, { signal, onStall });
      this.#set({ state: "done", problem: "" });
    } catch (error) {
      if (signal.aborted) return;
      this.#set({ state: "failed", note: "", problem: error.message });
      return error;
    }
  }

  stop(note = "Stopped") {
    this.#run?.abort();
    if (this.isRunning) this.#set(stopped(note));
  }

  // For each event of a stream.
  update(changes) {
    Object.assign(this.answer, { problem: "" }, changes);
    this.#drawing ??= setTimeout(() => this.show(), 20 + IDLE_SHARE * this.#drawMs);
  }

  show() {
    clearTimeout(this.#drawing);
    this.#drawing = null;
    const start = performance.now();
    const { model, state, note, problem, stages } = this.answer;
    this.card.ariaLabel = model;
    this.body.ariaBusy = String(this.isRunning); // so that a screen reader says it once, whole
    this.#stages.show(stages);
    this.#note.textContent = note;
    this.#showProblem(problem);
    this.retry.hidden = this.isRunning && !problem;
    this.retry.textContent = state === "done" ? "Regenerate" : "Retry";
    this.retry.classList.toggle("urged", Boolean(problem));
    this.draw();
    this.#drawMs = performance.now() - start;
  }

  #set(changes) {
    Object.assign(this.answer, changes);
    this.show();
  }

  #showProblem(problem) {
    if (!problem) return this.#problem.remove();
    this.#problem.textContent = problem;
    this.#note.parentNode.before(this.#problem);
  }
}

const stopped = (note) => ({ state: "stopped", note, problem: "" });
