// A question and its answer.

import { chat } from "./client.js";
import { button, copyButton, element } from "./dom.js";
import { Markdown } from "./markdown.js";
import { Prompt } from "./prompt.js";
import { Turn } from "./turn.js";

export class Exchange extends Turn {
  #name = element("p", { className: "name" });
  #text = new Markdown("text");
  #thoughts = new Markdown("thoughts");
  #summary = element("summary");
  #thinking = element("details", { className: "thinking" }, this.#summary, this.#thoughts.node);
  #copy = copyButton("answer", () => this.answer.text.trim());

  constructor(saved, onRetry, onEdit) {
    super(saved, onRetry);
    const edit = button("Edit question", () => onEdit(this), { className: "quiet edit" });
    for (const control of [this.retry, edit]) control.classList.add("if-last");
    this.controls.prepend(this.#copy, edit);
    this.body.append(this.#name, this.#thinking, this.#text.node);
  }

  // Earlier thinking is not among them: the templates of models that think drop it.
  messages() {
    const { text, state } = this.answer;
    const question = { role: "user", parts: [...this.attachments, this.text] };
    return text || state === "done" ? [question, { role: "assistant", parts: [text] }] : [question];
  }

  async fill({ model, settings, turns }, watch) {
    const prompt = new Prompt(turns, model, settings);
    let [text, reasoning, finishReason] = ["", "", null];
    try {
      for await (const { choices, progress, stages, usage } of chat(await prompt.body(), watch)) {
        const { delta, finish_reason } = choices[0] ?? {};
        text = (text + (delta?.content ?? "")).trimStart(); // a template puts its space back
        reasoning += delta?.reasoning ?? "";
        finishReason ??= finish_reason;
        const note = progress ? `Encoding: ${progress[0]} of ${progress[1]}` : "";
        this.update({ text, reasoning, stages, note });
        if (usage) this.update({ note: summary(usage, stages, finishReason) });
      }
    } catch (error) {
      if (!watch.signal.aborted) error.message = prompt.explain(error);
      throw error;
    }
  }

  draw() {
    const { model, text, reasoning = "" } = this.answer;
    this.#name.textContent = model;
    this.#thinking.hidden = !reasoning.trim();
    this.#summary.textContent = this.isRunning && !text ? "Thinking…" : "Thinking";
    this.#thoughts.show(reasoning);
    this.#text.show(text);
    this.#copy.hidden = !text;
  }
}

function summary(usage, stages, finishReason) {
  const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = usage;
  const cached = details.cached_tokens ? ` (${details.cached_tokens} from the cache)` : "";
  const facts = [
    `${read} tokens read${cached}`,
    `${written} written`,
    stages.decode && `${Math.round((written - 1) / stages.decode)} tokens/s`,
    finishReason === "length" && "cut off at the limit",
  ];
  return facts.filter(Boolean).join(" · ");
}
