// Builds elements, and writes numbers for people. A string only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * An element, with a class name or attributes. Children that are absent or false are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, string>} attributes
 * @param {...(Child | Child[])} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, attributes = "", ...children) {
  const made = document.createElement(tag);
  const named = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(named)) {
    if (value) made.setAttribute(name, value);
  }
  fill(made, ...children);
  return made;
}

/**
 * Replaces an element's children.
 * @param {Element} parent
 * @param {...(Child | Child[])} children
 */
export function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat()) {
    if (child) parent.append(child);
  }
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @param {string} label
 * @param {() => void} act
 * @param {Record<string, string>} attributes
 */
export function button(label, act, attributes = {}) {
  const made = element("button", { type: "button", ...attributes }, label);
  made.addEventListener("click", act);
  return made;
}

/**
 * @param {string} label
 * @param {(isOn: boolean) => void} act
 */
export function checkbox(label, act) {
  const input = element("input", { type: "checkbox" });
  input.addEventListener("change", () => act(input.checked));
  return element("label", "checkbox", input, label);
}

/**
 * A section that builds its body when it is first opened.
 * @param {Child[]} summary
 * @param {() => Child | Child[]} body
 * @param {boolean} isOpen
 */
export function fold(summary, body, isOpen = false) {
  const inside = element("div", "inside", isOpen && body());
  const made = element("details", "", element("summary", "", summary), inside);
  made.open = isOpen;
  if (!isOpen) made.addEventListener("toggle", () => fill(inside, body()), { once: true });
  return made;
}

/**
 * Says why there is nothing to show, and what to do.
 * @param {string} title
 * @param {...Child} advice
 */
export function notice(title, ...advice) {
  return element("div", "notice", element("strong", "", title), element("p", "", advice));
}

/**
 * @param {string} text
 * @param {"good" | "warn" | "bad" | "busy" | "plain"} tone
 */
export function pill(text, tone = "plain") {
  return element("span", `pill ${tone}`, text);
}

/** @type {Record<string, "good" | "warn" | "bad" | "busy">} */
const OUTCOME_TONES = { stop: "good", tool_calls: "good", error: "bad", refused: "bad", running: "busy" };

/** @param {string} outcome */
export function outcomePill(outcome) {
  return pill(outcome, OUTCOME_TONES[outcome] ?? "warn");
}

const NUMBERS = new Intl.NumberFormat("en");
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @param {number} count */
export function number(count) {
  return NUMBERS.format(count);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 10) return `${ms.toFixed(1)} ms`;
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return `${(ms / 1000).toFixed(ms < 100_000 ? 1 : 0)} s`;
}

/** @param {number} time Milliseconds since 1970. */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })} `;
  return day + CLOCK.format(date);
}
