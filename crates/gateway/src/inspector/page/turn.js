// The open turn: what became of it, its timeline, and the tabs below.

import { getDetails, getSavedFile, messageOf } from "./api.js";
import {
  button,
  byId,
  clock,
  counted,
  duration,
  element,
  fill,
  notice,
  number,
  outcomePill,
  pill,
} from "./dom.js";
import { returnToList } from "./list.js";
import { outputTab } from "./output.js";
import { promptTab } from "./prompt.js";
import { requestTab } from "./request.js";
import { currentRoute, go } from "./route.js";
import { sessionTab } from "./session.js";
import { timeline } from "./timeline.js";

/** @import { Details, Summary } from "./api.js" */
/** @import { Child } from "./dom.js" */

/** @type {Record<string, (turn: Details) => Child[] | Promise<Child[]>>} */
const TABS = { output: outputTab, prompt: promptTab, request: requestTab, session: sessionTab };
export const TAB_NAMES = Object.keys(TABS);

const KEYS = {
  "/": "Find a request id",
  "j k": "The next turn, and the one before",
  "1 2 3 4": "Output, prompt, request and session",
  s: "Save the turn",
  Esc: "Back to the list",
};

const pane = byId("turn", HTMLElement);
const head = element("div", "head");
const saved = element("p", { class: "saved", role: "status" });
const tabs = element("div", "tabs", TAB_NAMES.map(tabButton));
const panel = element("div", "panel");

/** @type {Details | null} */
let shown = null;
/** The turn and the tab that were last asked for. An answer about any other comes too late. */
let wanted = "";

/**
 * @param {string} name
 * @param {number} place
 */
function tabButton(name, place) {
  return button(name, () => go({ tab: name }), { name, "aria-keyshortcuts": String(place + 1) });
}

/** Shows the route's turn and tab, unless they are shown already. */
export async function followRoute() {
  const route = currentRoute();
  const turn = Number(route.get("turn"));
  const tab = TAB_NAMES.find((name) => name === route.get("tab")) ?? "output";
  const view = `${turn} ${tab}`;
  if (view === wanted) return;
  wanted = view;
  document.body.classList.toggle("has-turn", Boolean(turn));
  if (!turn) {
    shown = null;
    return fill(pane, welcome());
  }
  try {
    const details = shown?.summary.number === turn ? shown : await getDetails(turn);
    if (view === wanted) await show(details, tab);
  } catch (error) {
    if (view !== wanted) return;
    shown = null;
    const again = button("Try again", showAgain, { class: "link" });
    fill(pane, backButton(), notice("The turn cannot be shown", messageOf(error), " ", again));
  }
}

function showAgain() {
  wanted = "";
  followRoute();
}

/** Fetches the open turn again if it is still running. The other tabs stay, since someone may be reading them. */
export async function refreshRunningTurn() {
  if (shown?.summary.outcome !== "running") return;
  const view = wanted;
  const details = await getDetails(shown.summary.number);
  if (view !== wanted) return;
  shown = details;
  fill(head, headContent(details));
  if (view.endsWith("output") && !details.is_too_large) fill(panel, outputTab(details));
}

/**
 * @param {Details} details
 * @param {string} tab
 */
async function show(details, tab) {
  if (details !== shown) {
    shown = details;
    fill(head, headContent(details));
    fill(saved);
    fill(pane, backButton(), head, saved, tabs, panel);
    pane.scrollTop = 0;
  }
  for (const choice of tabs.querySelectorAll("button")) choice.ariaPressed = String(choice.name === tab);
  fill(panel, element("p", "hint", "Loading…"));
  const view = wanted;
  const content = details.is_too_large && tab !== "session" ? tooLarge() : await TABS[tab]?.(details);
  if (view === wanted) fill(panel, content);
}

function welcome() {
  const rows = Object.entries(KEYS).flatMap(([keys, effect]) => [
    element(
      "dt",
      "",
      keys.split(" ").map((key) => element("kbd", "", key)),
    ),
    element("dd", "", effect),
  ]);
  const advice = "Every reply has its id in X-Request-Id, and the log has it as request_id.";
  return element(
    "div",
    "welcome",
    notice("Choose a turn, or find one by its request id", advice),
    element("dl", "", rows),
  );
}

function tooLarge() {
  const advice = "It needs over a quarter of --inspect-memory. Raise that to see such turns.";
  return notice("Its text was too large to keep", advice);
}

function backButton() {
  return button("← All turns", returnToList, { class: "link back" });
}

/** @param {Details} turn */
function headContent(turn) {
  const { summary } = turn;
  const hint = "Saves the turn, prompt included, as a file that `truetoken probe --requests` replays";
  const save = button("Save for replay", saveTurn, {
    class: "primary",
    title: hint,
    "aria-keyshortcuts": "s",
  });
  const title = element(
    "div",
    "row title",
    outcomePill(summary.outcome),
    element("h2", "", summary.request_id),
    save,
  );
  return [title, facts(summary), findings(turn), timeline(turn)];
}

/** @param {Summary} turn */
function facts(turn) {
  const mode = turn.mode && (turn.mode === "tokens" ? "token mode" : "chat mode");
  const cached = turn.cached_tokens === null ? "" : `, ${number(turn.cached_tokens)} cached`;
  const entries = {
    Time: `${clock(turn.time)}, took ${duration(turn.ms)}`,
    Caller: filterButton("caller", turn.caller),
    Model: filterButton("model", turn.model),
    Session: filterButton("session", turn.session, turn.session?.slice(0, 8)),
    Route: [`${turn.api} API`, turn.is_streamed && "streamed", mode].filter(Boolean).join(", "),
    Prompt: turn.prompt_tokens !== null && `${counted(turn.prompt_tokens, "token")}${cached}`,
    Output: turn.completion_tokens !== null && counted(turn.completion_tokens, "token"),
  };
  const known = Object.entries(entries).filter(([, value]) => value);
  return element(
    "dl",
    "facts",
    known.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
  );
}

/**
 * @param {string} facet
 * @param {string | null} value
 * @param {string} [label]
 */
function filterButton(facet, value, label) {
  if (!value) return null;
  const title = `List only the turns of this ${facet}`;
  return button(label ?? value, () => go({ id: null, [facet]: value }), { class: "link", title });
}

/**
 * Says in words what went wrong, worst first.
 * @param {Details} turn
 */
function findings(turn) {
  const found = [];
  if (turn.error) found.push(finding("bad", `${turn.error.status} ${turn.error.code}`, turn.error.message));
  if (turn.summary.outcome === "cancelled") {
    const cause = "The client hung up, or stopped reading. If it gave up waiting, raise its timeout.";
    found.push(finding("warn", "cancelled", cause));
  }
  if (turn.summary.outcome === "length") {
    found.push(finding("warn", "length", "The request's token limit or the model's context cut the turn."));
  }
  for (const fault of turn.defects) found.push(finding("bad", fault.kind, `Not repaired: ${fault.detail}.`));
  for (const fault of turn.repairs) found.push(finding("warn", fault.kind, `Repaired: ${fault.detail}.`));
  if (turn.fallback) found.push(finding("plain", "chat mode", `It left token mode: ${turn.fallback}.`));
  return found.length > 0 && element("ul", "findings", found);
}

/**
 * @param {"warn" | "bad" | "plain"} tone
 * @param {string} name
 * @param {string} words
 */
function finding(tone, name, words) {
  return element("li", tone, pill(name, tone), element("span", "", words));
}

export async function saveTurn() {
  if (!shown) return;
  const { number: turn, request_id } = shown.summary;
  const name = `${request_id.replace(/^\W|[^\w.-]/g, "_")}.jsonl`;
  try {
    const link = element("a", { href: URL.createObjectURL(await getSavedFile(turn)), download: name });
    link.click();
    URL.revokeObjectURL(link.href);
    const command = element("code", "", `truetoken probe SERVER_URL --requests ${name}`);
    fill(saved, "The file holds the whole prompt, so read it before you share it. To replay it: ", command);
  } catch (error) {
    fill(saved, element("span", "problem", messageOf(error)));
  }
}
