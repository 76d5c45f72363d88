// The filters, the open turn and its tab live after the URL's `#`, so that a view can be sent as a link.

export const FACETS = ["caller", "model", "session", "outcome", "fault"];
export const FILTERS = ["id", ...FACETS];

/** @typedef {Record<string, string | number | null>} Changes Null or nothing removes a value. */

export function currentRoute() {
  return new URLSearchParams(location.hash.slice(1));
}

/** The route's filters alone. */
export function currentFilters() {
  return new URLSearchParams([...currentRoute()].filter(([name]) => FILTERS.includes(name)));
}

/** @param {Changes} changes */
export function linkTo(changes) {
  const route = currentRoute();
  for (const [name, value] of Object.entries(changes)) {
    if (value) route.set(name, String(value));
    else route.delete(name);
  }
  return `#${route}`;
}

/**
 * Changes the route without a new entry in the browser's history.
 * @param {Changes} changes
 */
export function go(changes) {
  history.replaceState(null, "", linkTo(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

export function clearFilters() {
  go(Object.fromEntries(FILTERS.map((name) => [name, null])));
}
