// Calls to the server. Addresses are relative, so that the page works under any prefix.

import { recall, remember } from "./memory.js";

const SERVER = `The server at ${location.host}`;
const SERVERS_FAULT = "server_error";
const SILENCE_SECONDS = 10; // after which the server is asked how it is
const PATIENCE_SECONDS = 8; // with a call that costs it nothing

// It has no status if the server sent none.
export class Failure extends Error {
  constructor(message, { status, param, code } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }

  // Whether the same request would be refused again.
  get isRefusal() {
    return this.status >= 400 && this.status < 500 && ![408, 429].includes(this.status);
  }
}

let key = recall("key");

export function useKey(given) {
  key = given;
  remember("key", key);
}

export async function listModels() {
  const response = await call("v1/models", { signal: briefly() });
  return (await response.json()).data;
}

export function chat(body, watch) {
  const stream_options = { include_usage: true, include_stages: true };
  const request = {
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options }),
  };
  return events("v1/chat/completions", request, watch);
}

export function transcribe(fields, watch) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true })) {
    if (value) body.set(name, value);
  }
  return events("v1/audio/transcriptions", { body }, watch);
}

const briefly = () => AbortSignal.timeout(PATIENCE_SECONDS * 1000);

async function call(address, options) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(address, { ...options, headers }).catch(({ name }) => {
    const problem = name === "TimeoutError" ? "does not answer" : "cannot be reached";
    throw new Failure(`${SERVER} ${problem}.`);
  });
  if (response.ok) return response;
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error; // a proxy sends none
  throw failureOf(error ?? { message: `status ${status}`, type: SERVERS_FAULT }, status);
}

function failureOf({ message, type, param, code }, status) {
  const told = type === SERVERS_FAULT ? `${SERVER} failed: ${message}` : message;
  return new Failure(told, { status, param, code });
}

async function* events(address, request, { signal, onStall }) {
  const silence = new Silence(onStall);
  try {
    const response = await call(address, { ...request, method: "POST", signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let unread = ""; ; ) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new Failure(`${SERVER} went away before the end of its answer.`);
      silence.restart();
      const lines = (unread + value).split("\n\n");
      unread = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        signal.throwIfAborted();
        if (line === "data: [DONE]") return;
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw failureOf(event.error);
        yield event;
      }
    }
  } finally {
    silence.end();
  }
}

// A long prompt or a queue is silent too, so this only says what it finds, and gives nothing up.
class Silence {
  #onStall;
  #timer;

  constructor(onStall) {
    this.#onStall = onStall;
    this.restart();
  }

  restart(since = performance.now()) {
    this.end();
    const timer = setTimeout(async () => {
      const health = await fetch("health", { signal: briefly() }).catch(() => null);
      if (timer !== this.#timer) return;
      const state = health ? "is busy or stuck" : "has stalled";
      const seconds = Math.round((performance.now() - since) / 1000);
      this.#onStall(`${SERVER} ${state}: it has sent nothing for ${seconds} s.`);
      this.restart(since);
    }, SILENCE_SECONDS * 1000);
    this.#timer = timer;
  }

  end() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }
}
