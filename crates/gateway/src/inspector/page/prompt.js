// The prompt that the model was given, and where it left the turn before.

import { getPrompt } from "./api.js";
import { button, checkbox, clock, counted, element, fill, notice, number, pill } from "./dom.js";
import { linkTo } from "./route.js";
import { tokenView } from "./tokens.js";

/** @import { Details, Prefix, Prompt, Summary, Tokens } from "./api.js" */

const CONTEXT_CHARACTERS = 40;

/** @param {Details} turn */
export async function promptTab({ summary }) {
  const prompt = await getPrompt(summary.number);
  if (prompt.tokens) return [prefixCard(summary, prompt.prefix), promptCard(summary, prompt, prompt.tokens)];
  if (summary.mode === "chat") {
    const advice = "Only token mode knows the prompt's ids. The Request tab has what the client sent.";
    return [prefixCard(summary, prompt.prefix), notice("The server rendered this prompt itself", advice)];
  }
  return [notice("No prompt has been rendered", "The Request tab has what the client sent.")];
}

/**
 * @param {Summary} summary
 * @param {Prefix | null} prefix
 */
function prefixCard(summary, prefix) {
  const cached =
    summary.cached_tokens === null
      ? "The server did not say what it had cached"
      : `The server had ${counted(summary.cached_tokens, "token")} cached`;
  const heading = element(
    "div",
    "card-head",
    element("h3", "", "Cached prefix"),
    prefix && (prefix.is_broken ? pill("changed", "warn") : pill("intact", "good")),
    element("span", "aside", cached),
  );
  const body = prefix
    ? comparison(summary, prefix)
    : "No earlier turn of this session is kept to compare it with.";
  return element("section", "card prefix", heading, element("div", "card-body", body));
}

/**
 * @param {Summary} summary
 * @param {Prefix} prefix
 */
function comparison(summary, { earlier, shared_tokens, reasons, difference }) {
  const link = element("a", { href: linkTo({ turn: earlier.number }) }, `the turn at ${clock(earlier.time)}`);
  const total = summary.prompt_tokens === null ? "" : ` of ${number(summary.prompt_tokens)}`;
  const lead =
    shared_tokens === null
      ? "Compared with "
      : `The first ${number(shared_tokens)}${total} tokens are those of `;
  const text = element("p", "", lead, link, ". ", element("strong", "", reasons.join(" ")));
  if (!difference) return [text];
  const { before, was, now } = difference;
  return [
    text,
    differenceLine("was", before, element("del", "", oneLine(was))),
    differenceLine("now", before, element("ins", "", oneLine(now))),
  ];
}

/**
 * @param {string} label
 * @param {string} before
 * @param {HTMLElement} rest
 */
function differenceLine(label, before, rest) {
  const context = oneLine(before).slice(-CONTEXT_CHARACTERS).toWellFormed();
  const text = element("div", "tokens", element("span", "hint", `…${context}`), rest);
  return element("div", "part", element("span", "label", label), text);
}

/** @param {string} text */
function oneLine(text) {
  return text.replaceAll("\n", "↵");
}

/**
 * @param {Summary} summary
 * @param {Prompt} prompt
 * @param {Tokens} tokens
 */
function promptCard(summary, { prefix, message_ends }, tokens) {
  /** @type {[number, HTMLElement][]} */
  const notes = [];
  const jumps = [];
  if (summary.cached_tokens && summary.cached_tokens !== prefix?.shared_tokens) {
    const note = element("div", "note", `The server's cache ended here, at ${number(summary.cached_tokens)}`);
    notes.push([summary.cached_tokens, note]);
  }
  if (typeof prefix?.shared_tokens === "number") {
    const words = prefix.is_broken ? "It leaves the earlier turn here" : "The earlier turn ends here";
    const note = element(
      "div",
      `note ${prefix.is_broken ? "recovery" : ""}`,
      `${words}, at ${number(prefix.shared_tokens)}`,
    );
    notes.push([prefix.shared_tokens, note]);
    jumps.push(button(prefix.is_broken ? "Go to the change" : "Go to what is new", () => reveal(note)));
  }

  const body = element("div", "card-body");
  /** @param {boolean} showsBoundaries */
  const draw = (showsBoundaries) =>
    fill(body, tokenView(tokens, { showsBoundaries, notes, messageEnds: message_ends }));
  draw(false);
  jumps.push(button("Go to the end", () => reveal(body.lastElementChild?.lastElementChild)));
  const title = element("h3", "", `Prompt, ${counted(tokens.ids.length, "token")}`);
  const controls = element("span", "aside row", checkbox("Token boundaries", draw), jumps);
  return element("section", "card prompt", element("div", "card-head sticky", title, controls), body);
}

/** @param {Element | null | undefined} target */
function reveal(target) {
  target?.scrollIntoView({ block: "center" });
  // The blocks around it get their true heights only once they are in view.
  requestAnimationFrame(() => requestAnimationFrame(() => target?.scrollIntoView({ block: "center" })));
}
