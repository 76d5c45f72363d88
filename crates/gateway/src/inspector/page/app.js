// The page's entry: asks for the key, polls the list, and reads the keyboard.

import { forgetKey, getListing, hasKey, keepKey, messageOf, WrongKey } from "./api.js";
import { byId, fill } from "./dom.js";
import * as list from "./list.js";
import { currentFilters, currentRoute, go } from "./route.js";
import * as turn from "./turn.js";

const POLL_MS = 1000;

const app = byId("app", HTMLElement);
const lock = byId("lock", HTMLFormElement);
const keyInput = byId("key", HTMLInputElement);
const search = byId("search", HTMLInputElement);
const live = byId("live", HTMLButtonElement);
const outage = byId("outage", HTMLElement);

/** The filters that the list was last asked for with. */
let listedFilters = "";

/** Fetches the list. The page opens once that works with the key. */
async function refresh() {
  const filters = currentFilters();
  const isNewSearch = app.hidden || String(filters) !== listedFilters;
  listedFilters = String(filters);
  try {
    const listing = await getListing(filters);
    if (String(filters) !== listedFilters) return;
    unlock();
    list.showListing(listing);
    const [only, other] = listing.turns;
    if (isNewSearch && only && !other && only.request_id === filters.get("id")) go({ turn: only.number });
    await turn.refreshRunningTurn();
    fill(outage);
  } catch (error) {
    if (error instanceof WrongKey) forgetKey();
    if (error instanceof WrongKey || app.hidden) askForKey(messageOf(error));
    else fill(outage, messageOf(error));
  }
}

function unlock() {
  if (!app.hidden) return;
  lock.hidden = true;
  app.hidden = false;
  keyInput.value = "";
  turn.followRoute();
}

/** @param {string} problem */
function askForKey(problem) {
  app.hidden = true;
  lock.hidden = false;
  fill(byId("lock-problem", HTMLElement), problem);
  keyInput.select();
  keyInput.focus();
}

async function poll() {
  if (!app.hidden && !document.hidden && !live.classList.contains("is-paused")) await refresh();
  setTimeout(poll, POLL_MS);
}

function followRoute() {
  if (app.hidden) return;
  list.followRoute();
  turn.followRoute();
  if (String(currentFilters()) !== listedFilters) refresh();
}

/**
 * What a key does, if it is one of ours.
 * @param {KeyboardEvent} event
 * @returns {(() => void) | undefined}
 */
function actionFor({ key, target }) {
  if (target === search) {
    if (key === "Enter" || key === "ArrowDown") return openFromSearch;
    return key === "Escape" && !search.value ? () => search.blur() : undefined;
  }
  if (target instanceof HTMLSelectElement) return undefined;
  const isInList = target instanceof Element && target.closest("nav") !== null;
  if (key === "/") return () => search.select();
  if (key === "j" || (isInList && key === "ArrowDown")) return () => list.openNeighbour(1);
  if (key === "k" || (isInList && key === "ArrowUp")) return () => list.openNeighbour(-1);
  if (!currentRoute().has("turn")) return undefined;
  if (key === "Escape") return list.returnToList;
  if (key === "s") return turn.saveTurn;
  const tab = turn.TAB_NAMES[Number(key) - 1];
  return tab ? () => openTab(tab) : undefined;
}

async function openFromSearch() {
  await refresh();
  list.openNeighbour(0);
}

/** @param {string} tab */
function openTab(tab) {
  go({ tab });
  // So that the arrow keys scroll it.
  byId("turn", HTMLElement).focus();
}

addEventListener("hashchange", followRoute);
addEventListener("keydown", (event) => {
  if (app.hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});
lock.addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(keyInput.value.trim());
  refresh();
});
live.addEventListener("click", () => fill(live, live.classList.toggle("is-paused") ? "Paused" : "Live"));
byId("close", HTMLButtonElement).addEventListener("click", () => {
  forgetKey();
  location.reload();
});

if (hasKey()) refresh();
else askForKey("");
poll();
