// What the model wrote in each attempt, and what the client got.

import { counted, element, notice, pill } from "./dom.js";
import { textView, tokenView } from "./tokens.js";

/** @import { Attempt, Details, Message, Tokens } from "./api.js" */

/** How many of the tokens that a retry kept are shown again. */
const KEPT_TOKENS_SHOWN = 48;

const LEGEND = {
  reasoning: "reasoning",
  text: "text",
  call: "call",
  markup: "markup",
  "markup inserted": "not sampled",
  "markup discarded": "discarded",
};

/** @param {Details} turn */
export function outputTab(turn) {
  if (turn.attempts.length === 0) {
    const isWaiting = turn.summary.outcome === "running";
    const title = isWaiting ? "The model has not been asked yet" : "The model was never asked";
    return [notice(title, "The Request tab has what the client sent.")];
  }
  const hasTokens = turn.attempts.some((attempt) => attempt.tokens);
  const keys = Object.entries(LEGEND).map(([kind, label]) => element("span", `token ${kind}`, label));
  return [
    hasTokens && element("div", "legend", keys, element("span", "hint", "Point at a token for its id.")),
    ...turn.attempts.map((attempt, place) => attemptCard(turn, attempt, place)),
    sentCard(turn),
  ];
}

/**
 * @param {Details} turn
 * @param {Attempt} attempt
 * @param {number} place
 */
function attemptCard(turn, attempt, place) {
  const heading = element(
    "div",
    "card-head",
    element("h3", "", `Attempt ${place + 1}`),
    attempt.fault && pill(attempt.fault.kind, "warn"),
    attempt.fault && element("span", "", attempt.fault.detail),
    place === turn.delivered_attempt && pill("delivered", "good"),
    element("span", "aside", attemptFacts(attempt)),
  );
  const body = attempt.tokens
    ? attemptTokens(attempt, attempt.tokens, turn.attempts[place + 1])
    : [recoveryNote(attempt), ...messageParts(attempt.message)];
  const caveat = "The server left some ids out, so their text was encoded again.";
  const inexact = attempt.are_ids_exact === false && element("p", "hint", caveat);
  return element("section", "card attempt", heading, element("div", "card-body", body, inexact));
}

/** @param {Attempt} attempt */
function attemptFacts(attempt) {
  const size = attempt.tokens
    ? counted(attempt.tokens.ids.length - attempt.kept_ids, attempt.kept_ids ? "new token" : "token")
    : "as the server parsed it";
  if (attempt.times.ended === null) return `${size}, still running`;
  return attempt.ending ? `${size}, ended by ${attempt.ending}` : `${size}, cut off`;
}

/** @param {Attempt} attempt */
function recoveryNote(attempt) {
  if (!attempt.recovery) return null;
  const kept = attempt.kept_ids ? `kept ${counted(attempt.kept_ids, "token")}, and ` : "";
  return element("div", "note recovery", `Recovery ${kept}${attempt.recovery}`);
}

/**
 * @param {Attempt} attempt
 * @param {Tokens} tokens
 * @param {Attempt | undefined} next
 */
function attemptTokens(attempt, tokens, next) {
  const note = recoveryNote(attempt);
  if (tokens.ids.length === 0) return [note, element("p", "hint", "No tokens.")];
  const inserted = new Set(attempt.inserted);
  const discardedFrom = next?.kept_ids ?? tokens.ids.length;

  /** @param {number} position */
  function classOf(position) {
    const classes = [attempt.parts?.[position]];
    if (inserted.has(position)) classes.push("inserted");
    if (position < attempt.kept_ids) classes.push("kept");
    if (position >= discardedFrom) classes.push("discarded");
    return classes.join(" ");
  }

  const from = Math.max(0, attempt.kept_ids - KEPT_TOKENS_SHOWN);
  const view = tokenView(tokens, {
    showsBoundaries: true,
    from,
    classOf,
    notes: note ? [[attempt.kept_ids, note]] : [],
  });
  // A fault is at an attempt's end, and a recovery near its start.
  const opensAtEnd = attempt.fault !== null || attempt.ending === null;
  return [scrolling(view, opensAtEnd)];
}

/**
 * @param {HTMLElement} view
 * @param {boolean} opensAtEnd
 */
function scrolling(view, opensAtEnd = false) {
  return element("div", opensAtEnd ? "scrolling from-end" : "scrolling", view);
}

/** @param {Details} turn */
function sentCard(turn) {
  const isDelivered = turn.delivered_attempt !== null;
  if (!isDelivered && !turn.sent) return null;
  const title = isDelivered ? "Delivered to the client" : "Streamed to the client before it ended";
  const heading = element("div", "card-head", element("h3", "", title));
  return element("section", "card sent", heading, element("div", "card-body", messageParts(turn.sent)));
}

/** @param {Message | null | undefined} message */
function messageParts(message) {
  const parts = [];
  if (message?.reasoning) parts.push(messagePart("reasoning", message.reasoning));
  if (message?.text) parts.push(messagePart("text", message.text));
  for (const call of message?.calls ?? []) {
    parts.push(messagePart("call", `${call.name} ${call.arguments}`, call.id));
  }
  return parts.length > 0 ? parts : [element("p", "hint", "No reasoning, text or call.")];
}

/**
 * @param {string} kind
 * @param {string} text
 * @param {string} title
 */
function messagePart(kind, text, title = "") {
  const view = text.trim() ? textView(text, kind) : textView(JSON.stringify(text), "markup");
  return element("div", "part", element("span", { class: "label", title }, kind), scrolling(view));
}
