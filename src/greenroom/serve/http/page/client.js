// Calls to the server. Addresses are relative, so that the page works under any prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The key lasts as long as the tab.
export const useKey = (key) => sessionStorage.setItem("key", key);

export async function describeModel() {
  const response = await call("v1/models");
  return (await response.json()).data[0];
}

export function chat(body, signal) {
  const stream_options = { include_usage: true, include_stages: true };
  return events("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options }),
    signal,
  });
}

export async function transcribe(file, signal) {
  const body = new FormData();
  body.set("file", file);
  const response = await call("v1/audio/transcriptions", { method: "POST", body, signal });
  const timings = response.headers.get("server-timing").matchAll(/(\w+);dur=([\d.]+)/g);
  const stages = Object.fromEntries([...timings].map(([, name, ms]) => [name, ms / 1000]));
  return { text: (await response.json()).text, stages };
}

async function call(address, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(address, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `status ${response.status}`, response.status);
}

async function* events(address, options) {
  const response = await call(address, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection ended before the answer did");
    const lines = (unread + value).split("\n\n");
    unread = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}
