// A session's turns: how its context grew, and how much of that the server had cached.

import { getListing } from "./api.js";
import { clock, counted, duration, element, notice, number, outcomePill, pill } from "./dom.js";
import { linkTo } from "./route.js";

/** @import { Details, Summary } from "./api.js" */

const MOST_TURNS = 2000;
const LEGEND = { cached: "cached", computed: "computed", unknown: "cache not reported", written: "output" };

/** @param {Details} turn */
export async function sessionTab({ summary }) {
  if (!summary.session)
    return [notice("It has no session", "A request gets one once its body has been read.")];
  const query = new URLSearchParams({ session: summary.session, limit: String(MOST_TURNS) });
  const listing = await getListing(query);
  const turns = listing.turns.toReversed();
  const latest = listing.found > turns.length ? "the latest " : "";
  const heading = element(
    "div",
    "card-head",
    element("h3", "", `Session, ${latest}${counted(turns.length, "turn")}`),
    summary.session_name && element("code", "", summary.session_name),
    element("span", "aside", cacheShare(turns)),
  );
  const body = element("div", "card-body", legend(turns), plot(turns, summary), table(turns, summary));
  return [element("section", "card session", heading, body)];
}

/** @param {Summary[]} turns */
function cacheShare(turns) {
  let cached = 0;
  let sent = 0;
  for (const turn of turns.filter((turn) => turn.cached_tokens !== null)) {
    cached += turn.cached_tokens ?? 0;
    sent += turn.prompt_tokens ?? 0;
  }
  return sent > 0 ? `${Math.round((100 * cached) / sent)}% of its prompts' tokens were cached` : "";
}

/** @param {Summary[]} turns */
function legend(turns) {
  const kinds = Object.entries(LEGEND).filter(([kind]) => turns.some((turn) => shares(turn)[kind]));
  return element(
    "div",
    "legend",
    kinds.map(([kind, label]) => element("span", "", element("i", `swatch ${kind}`), label)),
  );
}

/**
 * A turn's tokens by kind, from the foot of its bar.
 * @param {Summary} turn
 * @returns {Record<string, number>}
 */
function shares(turn) {
  const prompt = turn.prompt_tokens ?? 0;
  const written = turn.completion_tokens ?? 0;
  if (turn.cached_tokens === null) return { unknown: prompt, written };
  return { cached: turn.cached_tokens, computed: Math.max(0, prompt - turn.cached_tokens), written };
}

/**
 * The least round number that is no smaller than `size`, and has a round half.
 * @param {number} size
 */
function axisTop(size) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(size, 10)));
  return unit * ([1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8].find((step) => step * unit >= size) ?? 10);
}

/**
 * @param {Summary[]} turns
 * @param {Summary} open
 */
function plot(turns, open) {
  const top = axisTop(
    Math.max(...turns.map((turn) => (turn.prompt_tokens ?? 0) + (turn.completion_tokens ?? 0))),
  );
  const ticks = [top, top / 2, 0].map((tokens) => element("span", "", number(tokens)));
  const bars = turns.map((turn, place) => bar(turn, place, top));
  bars[turns.findIndex((turn) => turn.number === open.number)]?.classList.add("is-open");
  const area = element("div", "bars", bars);
  area.style.setProperty("--bars", String(bars.length));
  // The table below says the same, and is the way for the keyboard.
  return element("div", { class: "plot", "aria-hidden": "true" }, element("div", "ticks", ticks), area);
}

/**
 * @param {Summary} turn
 * @param {number} place
 * @param {number} top
 */
function bar(turn, place, top) {
  const title = `Turn ${place + 1}: ${count(turn.prompt_tokens)} in the prompt, ${count(turn.cached_tokens)} cached`;
  const made = element("a", { class: "bar", href: linkTo({ turn: turn.number }), title, tabindex: "-1" });
  for (const [kind, tokens] of Object.entries(shares(turn))) {
    const share = element("i", kind);
    share.style.height = `${(100 * tokens) / top}%`;
    made.append(share);
  }
  return made;
}

/** @param {number | null} tokens */
function count(tokens) {
  return tokens === null ? "–" : number(tokens);
}

/**
 * @param {Summary[]} turns
 * @param {Summary} open
 */
function table(turns, open) {
  const names = ["Turn", "Outcome", "Context", "Cached", "Output", "Took"];
  const head = element(
    "tr",
    "",
    names.map((name) => element("th", { scope: "col" }, name)),
  );
  const rows = turns.map((turn, place) => {
    const link = element("a", { href: linkTo({ turn: turn.number }) }, `${place + 1} · ${clock(turn.time)}`);
    const outcome = element(
      "div",
      "row",
      outcomePill(turn.outcome),
      turn.faults.map((kind) => pill(kind, "warn")),
    );
    const sizes = [turn.prompt_tokens, turn.cached_tokens, turn.completion_tokens].map(count);
    const cells = [link, outcome, ...sizes, duration(turn.ms)].map((content) => element("td", "", content));
    return element("tr", turn.number === open.number ? "is-open" : "", cells);
  });
  return element("div", "wide", element("table", "", element("thead", "", head), element("tbody", "", rows)));
}
