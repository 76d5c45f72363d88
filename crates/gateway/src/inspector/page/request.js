// What the client sent, in any of the three APIs. A refused body may have any shape.

import { getRequest } from "./api.js";
import { checkbox, counted, element, fill, fold, notice, pill } from "./dom.js";
import { textView } from "./tokens.js";

/** @import { Details } from "./api.js" */

/** The fields that hold the conversation, in the order in which a model reads them. */
const HISTORY_FIELDS = ["instructions", "system", "messages", "input"];
/** Where the APIs keep the words of a message or of one of its parts. */
const TEXT_FIELDS = ["reasoning_content", "reasoning", "thinking", "summary", "text", "content", "output"];
const PREVIEW_FIELDS = ["text", "content", "output", "tool_calls", "function", "summary"];
const PREVIEW_CHARACTERS = 200;
const MESSAGES_AT_ONCE = 1000;
/** Far deeper than any API nests text. */
const MOST_DEPTH = 12;

/** @param {Details} turn */
export async function requestTab({ summary }) {
  const text = await getRequest(summary.number);
  if (!text) return [notice("There is no body", "The client sent none, or it has not all arrived.")];
  const request = parseObject(text);
  const body = element("div", "card-body");
  /** @param {boolean} isRaw */
  const draw = (isRaw) => fill(body, isRaw || !request ? textView(text) : overview(request));
  draw(false);
  const title = element("h3", "", `Request, ${counted(text.length, "character")}`);
  const controls = element("span", "aside", request && checkbox("As it was sent", draw));
  return [element("section", "card request", element("div", "card-head sticky", title, controls), body)];
}

/**
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** @param {string} text */
function parseObject(text) {
  try {
    const value = JSON.parse(text);
    return isObject(value) ? value : null;
  } catch {
    return null;
  }
}

/** @param {Record<string, unknown>} request */
function overview(request) {
  const tools = Array.isArray(request.tools) ? request.tools : null;
  const settings = Object.entries(request).filter(
    ([name]) => !HISTORY_FIELDS.includes(name) && !(tools && name === "tools"),
  );
  /** @type {[string, unknown][]} */
  const history = [];
  for (const field of HISTORY_FIELDS) {
    const value = request[field];
    if (Array.isArray(value) && field !== "system") {
      for (const message of value) history.push([speaker(message), message]);
    } else if (value) {
      history.push([field, value]);
    }
  }
  return [fieldList(settings), tools && toolsFold(tools), ...historyFolds(history, history.length)];
}

/** @param {unknown} message */
function speaker(message) {
  const name = isObject(message) ? (message.role ?? message.type) : null;
  return typeof name === "string" ? name : "?";
}

/** @param {[string, unknown][]} fields */
function fieldList(fields) {
  const rows = fields.flatMap(([name, value]) => [
    element("dt", "", name),
    element("dd", "", textView(JSON.stringify(value))),
  ]);
  return rows.length > 0 && element("dl", "fields", rows);
}

/** @param {unknown[]} tools */
function toolsFold(tools) {
  const names = tools.map(toolName);
  const declarations = () =>
    tools.map((tool) => fold([toolName(tool)], () => textView(JSON.stringify(tool, null, 2))));
  return fold([pill(counted(tools.length, "tool")), element("span", "line", names.join(", "))], declarations);
}

/** @param {unknown} tool */
function toolName(tool) {
  if (!isObject(tool)) return "?";
  const name = isObject(tool.function) ? tool.function.name : (tool.name ?? tool.type);
  return typeof name === "string" ? name : "?";
}

/**
 * The messages up to `end`. Of very many, the earlier ones wait in a fold of their own.
 * @param {[string, unknown][]} history
 * @param {number} end
 * @returns {HTMLElement[]}
 */
function historyFolds(history, end) {
  const start = Math.max(0, end - MESSAGES_AT_ONCE);
  const folds =
    start > 0 ? [fold([counted(start, "earlier message")], () => historyFolds(history, start))] : [];
  for (const [offset, [role, message]] of history.slice(start, end).entries()) {
    const place = start + offset;
    const summary = [
      element("span", "place", String(place + 1)),
      pill(role),
      element("span", "line", preview(message)),
    ];
    folds.push(fold(summary, () => contentViews(message, 0), place === history.length - 1));
  }
  return folds;
}

/** @param {unknown} message */
function preview(message) {
  return (firstWords(message, 0) || JSON.stringify(message)).slice(0, PREVIEW_CHARACTERS);
}

/**
 * @param {unknown} value
 * @param {number} depth
 * @returns {string}
 */
function firstWords(value, depth) {
  if (typeof value === "string") return value;
  if (depth > MOST_DEPTH) return "";
  if (Array.isArray(value)) return value.map((part) => firstWords(part, depth + 1)).find(Boolean) ?? "";
  if (!isObject(value)) return "";
  const given = value.arguments ?? value.input;
  if (typeof value.name === "string" && given) {
    return `${value.name}(${typeof given === "string" ? given : JSON.stringify(given)})`;
  }
  return firstWords(
    PREVIEW_FIELDS.map((name) => value[name]),
    depth + 1,
  );
}

/**
 * Words as text, and all else as fields.
 * @param {unknown} value
 * @param {number} depth
 * @returns {(HTMLElement | false)[]}
 */
function contentViews(value, depth) {
  if (typeof value === "string") return [textView(value)];
  if (Array.isArray(value) && depth < MOST_DEPTH)
    return value.flatMap((part) => contentViews(part, depth + 1));
  if (!isObject(value) || depth >= MOST_DEPTH) return [textView(JSON.stringify(value))];
  const words = TEXT_FIELDS.filter((name) => value[name]);
  const others = Object.entries(value).filter(([name]) => name !== "role" && !words.includes(name));
  const parts = words.map((name) =>
    element(
      "div",
      "part",
      element("span", "label", name.replace("_content", "")),
      element("div", "", contentViews(value[name], depth + 1)),
    ),
  );
  return [...parts, fieldList(others)];
}
