// A model's Markdown as nodes. markdown-it only parses: its tokens become elements here, so no
// text is ever read as HTML, and the only address that reaches the page is a link's.

import { copyButton, element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const MAX_DEPTH = 50; // the parser bounds lists and quotes, but not emphasis
const HEADINGS_ABOVE = 1; // the page's own
const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;

const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (address) => WEB_ADDRESS.test(address); // any other link stays as written

export class Markdown {
  #shown = "";

  constructor(className) {
    this.node = element("div", { className: `markdown ${className}` });
  }

  show(text) {
    if (text === this.#shown) return;
    this.#shown = text;
    patch(this.node, build(parser.parse(text, {})));
  }
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.hidden) continue; // the paragraphs of a tight list
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting === 0) parent.append(leaf(token));
    else open.push(open.length < MAX_DEPTH ? parent.appendChild(container(token)) : parent);
  }
  return open[0];
}

function container(token) {
  switch (token.type) {
    case "link_open":
      return link(token.attrGet("href"));
    case "heading_open":
      return element(`h${Math.min(6, Number(token.tag[1]) + HEADINGS_ABOVE)}`, { dir: "auto" });
    case "ordered_list_open":
      return element("ol", { start: token.attrGet("start") ?? 1, dir: "auto" });
    case "bullet_list_open":
    case "paragraph_open":
      return element(token.tag, { dir: "auto" });
    case "table_open":
      return element("table", { tabIndex: 0 }); // it may scroll
    case "th_open":
    case "td_open":
      return element(token.tag, { className: token.attrGet("style")?.split(":")[1] ?? "" });
    default:
      return element(token.tag);
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", {}, token.content);
    case "image": // to load it would tell its host whatever the model put in the address
      return link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "softbreak": // models break lines of verse and of addresses this way
    case "hardbreak":
    case "hr":
      return element(token.tag);
    default:
      return token.content;
  }
}

function link(href, ...children) {
  if (!WEB_ADDRESS.test(href)) return element("span", {}, ...children);
  const apart = { target: "_blank", rel: "noopener noreferrer" };
  return element("a", { href, title: href, ...apart }, ...children);
}

function codeBlock({ info, content }) {
  const language = element("span", {}, info.trim().split(/\s/)[0]);
  const copy = copyButton("code", (pressed) => pressed.parentNode.nextSibling.textContent);
  const code = element("pre", { tabIndex: 0 }, element("code", {}, content.replace(/\n$/, "")));
  return element("div", { className: "code" }, element("div", {}, language, copy), code);
}

// Changes only what differs, so that a selection, the focus and a click outlast a growing answer.
function patch(node, wanted) {
  const [olds, news] = [[...node.childNodes], [...wanted.childNodes]];
  news.forEach((fresh, at) => {
    const old = olds[at];
    if (!old) node.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (isContinued(old, fresh)) old.appendData(fresh.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
    else if (old.localName !== "button") patch(old, fresh); // which may be saying "Copied"
  });
  for (const old of olds.slice(news.length)) old.remove();
}

function isContinued(old, fresh) {
  return old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data);
}
