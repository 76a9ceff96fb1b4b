// Building the page. Whatever a user or a model wrote goes in as a text node, never as markup.

const COPIED_MS = 1500;

export const ui = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [node.id, node]),
);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

// `textOf` is given the button, at the click.
export function copyButton(what, textOf) {
  const copy = async ({ currentTarget: pressed }) => {
    const outcome = (await copied(textOf(pressed))) ? "Copied" : "Not copied";
    pressed.textContent = ui.status.textContent = outcome;
    setTimeout(() => {
      pressed.textContent = "Copy";
      ui.status.textContent = "";
    }, COPIED_MS);
  };
  return button("Copy", copy, { ariaLabel: `Copy ${what}` });
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function notify(message, ...controls) {
  ui.notice.replaceChildren(...(message ? [element("span", {}, message), ...controls] : []));
}

async function copied(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page from another machine has no `clipboard` unless it came by HTTPS.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isDone = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isDone;
  }
}
