// Where a turn's time went.

import { duration, element } from "./dom.js";

/** @import { Attempt, Details } from "./api.js" */

/** @typedef {{ kind: string, label: string, from: number, to: number }} Span In milliseconds. */

/** A step that takes less of the turn than this is drawn, but not listed. */
const LEAST_LISTED_SHARE = 0.02;
/** Output that arrives within this time was not streamed, and shows nothing of its own pace. */
const AT_ONCE_MS = 5;

/** @param {Details} turn */
export function timeline(turn) {
  const total = turn.summary.ms;
  const asked = turn.attempts[0]?.times.began ?? total;
  const read = turn.read_ms ?? total;
  const rows = [
    row("Request", total, [
      { kind: "waiting", label: "upload", from: 0, to: read },
      { kind: "gateway", label: "preparing", from: read, to: asked },
    ]),
    ...turn.attempts.map((attempt, place) =>
      row(`Attempt ${place + 1}`, total, attemptSpans(attempt, total)),
    ),
  ];
  if (turn.first_sent_ms !== null) {
    rows.push(
      row("To client", total, [{ kind: "gateway", label: "streaming", from: turn.first_sent_ms, to: total }]),
    );
  }
  return element("section", { class: "timeline", "aria-label": "Timeline" }, rows.flat());
}

/**
 * @param {Attempt} attempt
 * @param {number} total
 * @returns {Span[]}
 */
function attemptSpans({ times, ending, message, parts }, total) {
  const ended = times.ended ?? total;
  const first = times.first_output ?? ended;
  if (ending && times.resumed.length === 0 && ended - first < AT_ONCE_MS) {
    return [{ kind: "waiting", label: "whole reply after", from: times.began, to: ended }];
  }
  const answered = times.past_reasoning ?? ended;
  const hasCall = Boolean(message?.calls.length || parts?.includes("call"));
  return [
    { kind: "waiting", label: "waiting", from: times.began, to: first },
    { kind: "reasoning", label: "reasoning", from: first, to: answered },
    { kind: hasCall ? "call" : "text", label: hasCall ? "call" : "answer", from: answered, to: ended },
    ...times.resumed.map((at) => ({ kind: "resumed", label: "resumed after a break", from: at, to: at })),
  ];
}

/**
 * @param {string} name
 * @param {number} total
 * @param {Span[]} spans
 */
function row(name, total, spans) {
  const track = element("div", "track");
  const steps = [];
  const longest = Math.max(...spans.map(({ from, to }) => to - from));
  for (const { kind, label, from, to } of spans) {
    const isMoment = kind === "resumed";
    if (to <= from && !isMoment) continue;
    const step = isMoment ? label : `${label} ${duration(to - from)}`;
    const piece = element("i", { class: kind, title: `${step}, from ${duration(from)}` });
    piece.style.left = `${(100 * from) / total}%`;
    piece.style.width = `${(100 * (to - from)) / total}%`;
    track.append(piece);
    if (isMoment || to - from >= Math.min(longest, total * LEAST_LISTED_SHARE)) steps.push(step);
  }
  return [element("span", "name", name), track, element("span", "steps", steps.join(", "))];
}
