// The list of turns, and its filters.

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
import { clearFilters, currentFilters, currentRoute, FACETS, go, linkTo } from "./route.js";

/** @import { Listing, Summary } from "./api.js" */

const rows = byId("turns", HTMLElement);
const note = byId("list-note", HTMLElement);
const search = byId("search", HTMLInputElement);
const selects = FACETS.map(facetSelect);
fill(byId("filters", HTMLElement), selects);
search.addEventListener("input", () => go({ id: search.value.trim() }));

/**
 * Rows are kept between polls, and with them the keyboard's focus and the place in the list.
 * @type {Map<number, { row: HTMLAnchorElement, isRunning: boolean }>}
 */
let shown = new Map();

/** @param {string} facet */
function facetSelect(facet) {
  const select = element("select", { name: facet, "aria-label": `Filter by ${facet}` });
  select.addEventListener("change", () => go({ [facet]: select.value }));
  return select;
}

/** @param {Listing} listing */
export function showListing(listing) {
  showRows(listing.turns);
  for (const select of selects) showChoices(select, listing.choices[select.name] ?? []);
  showNote(listing);
  const since = listing.oldest_time === null ? "" : ` since ${clock(listing.oldest_time)}`;
  const memory = `${mebibytes(listing.bytes)} of ${mebibytes(listing.capacity)} MiB`;
  fill(byId("memory", HTMLElement), `${counted(listing.kept, "turn")}${since} · ${memory}`);
  followRoute();
}

/** @param {number} bytes */
function mebibytes(bytes) {
  return number(Math.ceil((bytes / 2 ** 20) * 10) / 10);
}

/** @param {Summary[]} turns */
function showRows(turns) {
  const earlier = shown;
  shown = new Map();
  for (const turn of turns) {
    const known = earlier.get(turn.number);
    const row = known?.row ?? element("a", "turn-row");
    if (!known || known.isRunning) fill(row, rowContent(turn));
    shown.set(turn.number, { row, isRunning: turn.outcome === "running" });
  }
  for (const [turn, { row }] of earlier) {
    if (!shown.has(turn)) row.remove();
  }
  let next = rows.firstElementChild;
  for (const { row } of shown.values()) {
    if (row === next) next = row.nextElementSibling;
    else rows.insertBefore(row, next);
  }
}

/** @param {Summary} turn */
function rowContent(turn) {
  const faults = turn.faults.map((kind) => pill(kind, "warn"));
  const size = turn.prompt_tokens === null ? null : counted(turn.prompt_tokens, "token");
  const retries = turn.attempts > 1 ? counted(turn.attempts, "attempt") : null;
  const facts = [turn.caller, retries, size, duration(turn.ms), turn.model].filter(Boolean);
  return [
    element("div", "row", outcomePill(turn.outcome), faults, element("time", "", clock(turn.time))),
    element("div", "line", turn.asked || turn.request_id),
    turn.answered ? element("div", "line answer", turn.answered) : null,
    element("div", "line facts", facts.join(" · ")),
  ];
}

/**
 * @param {HTMLSelectElement} select
 * @param {{ value: string, turns: number }[]} choices
 */
function showChoices(select, choices) {
  const chosen = currentRoute().get(select.name) ?? "";
  // An open menu must not change under the pointer.
  if (document.activeElement === select && select.value === chosen) return;
  const options = [new Option(select.name === "fault" ? "Fault or not" : `All ${select.name}s`, "")];
  const isListed = !chosen || choices.some((choice) => choice.value === chosen);
  for (const { value, turns } of isListed ? choices : [{ value: chosen, turns: 0 }, ...choices]) {
    options.push(new Option(`${choiceName(select.name, value)} (${number(turns)})`, value));
  }
  fill(select, options);
  select.value = chosen;
}

/**
 * @param {string} facet
 * @param {string} value
 */
function choiceName(facet, value) {
  if (facet === "fault" && value === "any") return "With a fault";
  return facet === "session" ? value.slice(0, 8) : value;
}

/** @param {Listing} listing */
function showNote(listing) {
  const content = noteFor(listing);
  if (content?.textContent !== note.textContent) fill(note, content);
}

/** @param {Listing} listing */
function noteFor({ turns, found, kept }) {
  const filters = currentFilters();
  const clear = button("Show all turns", clearFilters, { class: "link" });
  if (found === 0 && filters.has("id")) {
    const others = filters.size > 1 ? "The other filters may hide it. " : "";
    const elsewhere = "It may have gone to another replica, or be older than what is kept. ";
    const refused = "A request that was turned away for its key is only in the log. ";
    return notice("No turn has this id", others, elsewhere, refused, clear);
  }
  if (kept === 0) {
    const base = element("code", "", new URL("v1", location.href).href);
    return notice("No turns yet", "Point a client at ", base, ". Its turns appear here as they begin.");
  }
  if (found === 0) return notice("No turn fits these filters", clear);
  if (found > turns.length) {
    return notice(
      `The latest ${number(turns.length)} of ${number(found)}`,
      "Filter the list to reach older turns.",
    );
  }
  return null;
}

/** Brings the controls, the links and the marked row into line with the route. */
export function followRoute() {
  const route = currentRoute();
  const id = route.get("id") ?? "";
  if (search.value.trim() !== id) search.value = id;
  for (const select of selects) select.classList.toggle("is-set", route.has(select.name));

  const open = Number(route.get("turn"));
  // The list is one stop for Tab, and the arrow keys move within it.
  const stop = shown.has(open) ? open : shown.keys().next().value;
  for (const [turn, { row }] of shown) {
    const link = linkTo({ turn });
    if (row.getAttribute("href") !== link) row.href = link;
    row.ariaCurrent = turn === open ? "true" : null;
    row.tabIndex = turn === stop ? 0 : -1;
  }
}

/**
 * Opens the turn so many rows below the open one, or the first if none is open.
 * @param {number} step
 */
export function openNeighbour(step) {
  const turns = [...shown.keys()];
  const place = turns.indexOf(Number(currentRoute().get("turn")));
  const turn = turns[place < 0 ? 0 : place + step];
  if (turn === undefined) return;
  go({ turn });
  shown.get(turn)?.row.focus();
}

/** Closes the open turn, and leaves the keyboard on its row. */
export function returnToList() {
  const row = shown.get(Number(currentRoute().get("turn")))?.row;
  go({ turn: null });
  row?.focus();
}
