// Shows long runs of tokens or text. They are cut into blocks, and the browser lays out only those in view.

import { element, fill, number } from "./dom.js";

/** @import { Tokens } from "./api.js" */

/** A block ends at the first line's end after so many tokens, or else at the second number. */
const USUAL_BLOCK_TOKENS = 300;
const MOST_BLOCK_TOKENS = 1500;
const BLOCK_CHARACTERS = 8000;
const CHARACTERS_IN_LINE = 110;

/**
 * @typedef {object} Look
 * @property {boolean} showsBoundaries Whether each token is an element of its own, which tells its id.
 * @property {number} [from] The first position to show.
 * @property {(position: number) => string} [classOf]
 * @property {[number, HTMLElement][]} [notes] What stands before the tokens at these positions.
 * @property {number[]} [messageEnds]
 */

/**
 * @param {Tokens} tokens
 * @param {Look} look
 */
export function tokenView(tokens, look) {
  const view = element("div", "tokens");
  const painter = new Painter(tokens, look);
  const notes = Map.groupBy(look.notes ?? [], ([position]) => Math.min(position, tokens.ids.length));
  const messageEnds = new Set(look.messageEnds);
  let start = look.from ?? 0;
  for (let end = start; end <= tokens.ids.length; end++) {
    const length = end - start;
    const endsMessage = messageEnds.has(end - 1);
    const isFull = length >= (tokens.texts[end - 1]?.endsWith("\n") ? USUAL_BLOCK_TOKENS : MOST_BLOCK_TOKENS);
    if (length > 0 && (endsMessage || isFull || notes.has(end) || end === tokens.ids.length)) {
      const block = painter.block(start, end);
      block.classList.toggle("ends-message", endsMessage);
      view.append(block);
      start = end;
    }
    for (const [, note] of notes.get(end) ?? []) view.append(note);
  }
  return view;
}

/** Makes the elements of a sequence of tokens. */
class Painter {
  /**
   * @param {Tokens} tokens
   * @param {Look} look
   */
  constructor(tokens, look) {
    this.tokens = tokens;
    this.look = look;
    this.markers = new Set(tokens.markers);
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  block(start, end) {
    const block = sizedBlock(this.tokens.texts.slice(start, end).join(""));
    if (!this.look.showsBoundaries) {
      fill(block, this.runs(start, end));
    } else if (this.tokens.ids.length <= MOST_BLOCK_TOKENS) {
      fill(block, this.singles(start, end));
    } else {
      fill(block, this.runs(start, end));
      whenInView(block, () => fill(block, this.singles(start, end)));
    }
    return block;
  }

  /**
   * One element for each marker, and one for each run of like tokens between them.
   * @param {number} start
   * @param {number} end
   */
  runs(start, end) {
    const runs = [];
    let position = start;
    while (position < end) {
      const first = position++;
      if (this.markers.has(first)) {
        runs.push(this.single(first));
        continue;
      }
      const kind = this.look.classOf?.(first);
      while (position < end && !this.markers.has(position) && this.look.classOf?.(position) === kind)
        position++;
      runs.push(element("span", kind, this.tokens.texts.slice(first, position).join("")));
    }
    return runs;
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  singles(start, end) {
    return Array.from({ length: end - start }, (_, offset) => this.single(start + offset));
  }

  /** @param {number} position */
  single(position) {
    const text = this.tokens.texts[position] ?? "";
    const title = `id ${this.tokens.ids[position]}, at ${number(position)}`;
    const token = element("span", { class: `token ${this.look.classOf?.(position) ?? ""}`, title });
    token.classList.toggle("marker", this.markers.has(position));
    token.classList.toggle("blank", /^[ \t]+$/.test(text));
    for (const piece of text.split(/(\n)/)) {
      token.append(piece === "\n" ? element("span", "newline", piece) : piece);
    }
    token.normalize();
    return token;
  }
}

/**
 * @param {Element} target
 * @param {() => void} act
 */
function whenInView(target, act) {
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    act();
  });
  observer.observe(target);
}

/**
 * An empty block that takes about the room of `text` until it is laid out, so that the scroll bar is about right.
 * @param {string} text
 */
function sizedBlock(text) {
  let lines = 0;
  for (const line of text.split("\n")) lines += Math.ceil((line.length + 1) / CHARACTERS_IN_LINE);
  const block = element("div", "block");
  block.style.setProperty("--lines", String(lines));
  return block;
}

/**
 * Text of any length, as it stands.
 * @param {string} text
 * @param {string} kind
 */
export function textView(text, kind = "") {
  const view = element("div", `tokens ${kind}`);
  let start = 0;
  while (start < text.length) {
    const piece = firstBlock(text.slice(start, start + BLOCK_CHARACTERS + 1));
    const block = sizedBlock(piece);
    block.append(piece);
    view.append(block);
    start += piece.length;
  }
  return view;
}

/**
 * All of a short text. A long one is cut after a line if possible, and never within a surrogate pair.
 * @param {string} text
 */
function firstBlock(text) {
  if (text.length <= BLOCK_CHARACTERS) return text;
  const wholeLines = text.slice(0, text.lastIndexOf("\n") + 1);
  return wholeLines || text.replace(/[\uD800-\uDBFF]$/, "");
}
