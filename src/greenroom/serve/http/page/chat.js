// The turns on screen, and the message that is being written.

import { Attachment, Tray } from "./attachments.js";
import { notify, ui } from "./dom.js";
import { Exchange } from "./exchange.js";
import { recall, recallFiles, remember } from "./memory.js";
import { chosenModel, modelNamed, takesText } from "./models.js";
import { readSettings, showWrongSetting } from "./settings.js";
import { Transcript } from "./transcript.js";

const KINDS = { Exchange, Transcript };

export const focusComposer = () => (ui.draft.hidden ? ui.choose : ui.draft).focus();

export class Chat {
  tray = new Tray(ui.tray, focusComposer);
  #turns = [];
  #queue = null; // the last run that was started, until it ends
  #onFailure;

  constructor(onFailure) {
    this.#onFailure = onFailure;
  }

  async restore() {
    const { turns = [], draft = "", tray = [] } = recall("chat") ?? {};
    const saved = [...tray, ...turns.flatMap((turn) => turn.attachments)];
    const files = await recallFiles(saved.map(({ id }) => id));
    const attached = (each) => new Attachment(each, files.get(each.id));
    for (const turn of turns) {
      this.#add(KINDS[turn.kind], { ...turn, attachments: turn.attachments.map(attached) }).show();
    }
    ui.draft.value = draft;
    this.tray.show(tray.map(attached));
  }

  save() {
    const chat = { turns: this.#turns, draft: ui.draft.value, tray: this.tray.attachments };
    if (!remember("chat", chat)) notify("The browser will not store this, so a reload loses it.");
  }

  send() {
    const model = chosenModel();
    const text = takesText(model) ? ui.draft.value.replace(/^\s*\n/, "").trimEnd() : "";
    const { attachments } = this.tray;
    if (this.#queue || !(text || attachments.length) || !this.#maySend(model)) return;
    this.tray.show([]);
    if (takesText(model)) {
      ui.draft.value = "";
      this.#ask(this.#add(Exchange, { text, attachments }), model);
    } else {
      const turns = attachments.map((each) => this.#add(Transcript, { attachments: [each] }));
      for (const turn of turns) this.#run(turn, model);
    }
    ui.scroller.scrollTop = 0; // its end, as it runs in reverse to follow a growing answer
  }

  stop(note) {
    for (const turn of this.#turns) turn.stop(note);
  }

  clear() {
    this.stop();
    for (const turn of this.#turns.splice(0)) turn.attachments.forEach((each) => each.discard());
    ui.turns.replaceChildren();
    notify("");
    this.save();
  }

  #maySend(model, attachments = this.tray.attachments) {
    const problem = showWrongSetting() || attachments.map((a) => a.problemFor(model)).find(Boolean);
    notify(problem);
    return !problem;
  }

  #add(Kind, saved) {
    const turn = new Kind(saved, this.#retry, this.#takeBack);
    this.#turns.push(turn);
    ui.turns.append(turn.node);
    return turn;
  }

  // A question that is refused would spoil every later one, so it leaves the chat.
  async #ask(turn, model) {
    const earlier = turn.answer;
    const error = await this.#run(turn, model);
    if (!error?.isRefusal) return;
    if (earlier?.text) Object.assign(turn, { answer: earlier }).show();
    else this.#takeBack(turn);
    notify(error.message);
  }

  // One at a time, so that a folder of recordings does not fill the server's queue.
  async #run(turn, model) {
    const context = { model, settings: readSettings(), turns: this.#turns, after: this.#queue };
    const run = turn.run(context);
    this.#setQueue(run);
    const error = await run;
    if (this.#queue === run) this.#setQueue(null);
    this.save();
    if (error) this.#onFailure(error);
    return error;
  }

  // With the model that is chosen now, if that is of the same kind.
  #retry = (turn) => {
    const isExchange = turn instanceof Exchange;
    const suits = (model) => model && takesText(model) === isExchange;
    const model = [chosenModel(), modelNamed(turn.answer.model)].find(suits);
    if (!model) return notify(`${turn.answer.model} is not on the server now.`);
    if (!this.#maySend(model, turn.attachments)) return;
    focusComposer();
    if (isExchange) this.#ask(turn, model);
    else this.#run(turn, model);
  };

  #takeBack = (turn) => {
    turn.stop();
    turn.node.remove();
    this.#turns = this.#turns.filter((other) => other !== turn);
    ui.draft.value = [turn.text, ui.draft.value].filter(Boolean).join("\n\n");
    this.tray.show([...turn.attachments, ...this.tray.attachments]);
    focusComposer();
  };

  #setQueue(run) {
    this.#queue = run;
    if ([ui.send, ui.stop].includes(document.activeElement)) focusComposer();
    ui.send.hidden = Boolean(run);
    ui.stop.hidden = !run;
  }
}
