// Fetches from the gateway with the inspector's key. The types are those of the Rust modules beside this folder.

/**
 * @typedef {object} Summary
 * @property {number} number
 * @property {string} request_id
 * @property {number} time
 * @property {number} ms
 * @property {string} api
 * @property {string | null} caller
 * @property {string | null} model
 * @property {string | null} session
 * @property {string | null} session_name
 * @property {"tokens" | "chat" | null} mode
 * @property {boolean} is_streamed
 * @property {string} outcome
 * @property {string[]} faults
 * @property {number} attempts
 * @property {number | null} prompt_tokens
 * @property {number | null} cached_tokens
 * @property {number | null} completion_tokens
 * @property {string} asked
 * @property {string} answered
 *
 * @typedef {object} Listing
 * @property {Summary[]} turns
 * @property {number} found
 * @property {number} kept
 * @property {number | null} oldest_time
 * @property {number} bytes
 * @property {number} capacity
 * @property {Record<string, { value: string, turns: number }[]>} choices
 *
 * @typedef {{ kind: string, detail: string }} Fault
 * @typedef {{ ids: number[], texts: string[], markers: number[] }} Tokens
 * @typedef {{ id: string, name: string, arguments: string }} Call
 * @typedef {{ reasoning: string | null, text: string, calls: Call[] }} Message
 *
 * @typedef {object} AttemptTimes In milliseconds from the turn's beginning.
 * @property {number} began
 * @property {number | null} first_output
 * @property {number | null} past_reasoning
 * @property {number[]} resumed
 * @property {number | null} ended
 *
 * @typedef {object} Attempt It has `message` in chat mode, and the fields after that in token mode.
 * @property {string | null} recovery
 * @property {number} kept_ids
 * @property {string | null} ending
 * @property {Fault | null} fault
 * @property {AttemptTimes} times
 * @property {Message} [message]
 * @property {Tokens} [tokens]
 * @property {string[]} [parts]
 * @property {number[]} [inserted]
 * @property {boolean} [are_ids_exact]
 *
 * @typedef {object} Details
 * @property {Summary} summary
 * @property {number | null} read_ms
 * @property {number | null} first_sent_ms
 * @property {string | null} fallback
 * @property {Attempt[]} attempts
 * @property {number | null} delivered_attempt
 * @property {Message | null} sent
 * @property {Fault[]} repairs
 * @property {Fault[]} defects
 * @property {{ status: number, code: string, message: string } | null} error
 * @property {boolean} is_too_large
 *
 * @typedef {object} Prefix
 * @property {Summary} earlier
 * @property {number | null} shared_tokens
 * @property {boolean} is_broken
 * @property {string[]} reasons
 * @property {{ before: string, was: string, now: string } | null} difference
 *
 * @typedef {{ tokens: Tokens | null, message_ends: number[], prefix: Prefix | null }} Prompt
 */

/** The key lasts as long as the tab. It is no cookie, so no other page can have it sent. */
const KEY_ITEM = "truetoken-inspect-key";
const TIMEOUT_MS = 60_000;

/** The gateway does not take the key. */
export class WrongKey extends Error {}

export function hasKey() {
  return sessionStorage.getItem(KEY_ITEM) !== null;
}

/** @param {string} key */
export function keepKey(key) {
  sessionStorage.setItem(KEY_ITEM, key);
}

export function forgetKey() {
  sessionStorage.removeItem(KEY_ITEM);
}

/** @param {string} path */
async function get(path) {
  // A header cannot carry other characters, and no key has them.
  const key = (sessionStorage.getItem(KEY_ITEM) ?? "").replace(/[^!-~]/g, " ");
  const options = { headers: { authorization: `Bearer ${key}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`inspect/api/${path}`, options).catch(() => {
    throw new Error("The gateway does not answer. Check that it is running.");
  });
  if (response.ok) return response;

  const body = await response.json().catch(() => null);
  /** @type {string} */
  const cause = body?.error?.message ?? `the answer was ${response.status}; check any proxy on the way`;
  const sentence = `${cause.charAt(0).toUpperCase()}${cause.slice(1)}.`;
  throw response.status === 401 ? new WrongKey(sentence) : new Error(sentence);
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Listing>}
 */
export async function getListing(query) {
  return (await get(`turns?${query}`)).json();
}

/**
 * @param {number} turn
 * @returns {Promise<Details>}
 */
export async function getDetails(turn) {
  return (await get(`turns/${turn}/details`)).json();
}

/**
 * @param {number} turn
 * @returns {Promise<Prompt>}
 */
export async function getPrompt(turn) {
  return (await get(`turns/${turn}/prompt`)).json();
}

/** @param {number} turn */
export async function getRequest(turn) {
  return (await get(`turns/${turn}/request`)).text();
}

/** @param {number} turn */
export async function getSavedFile(turn) {
  return (await get(`turns/${turn}/saved`)).blob();
}
