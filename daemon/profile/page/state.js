// What is being looked at. All of it is in the URL's fragment, so that a link or Back brings it back.

const USUAL_SECONDS = 900;
const LONGEST_SECONDS = 10 * 365 * 86400;
/** A bare number is minutes. @type {Record<string, number>} */
const SECONDS_IN = { "": 60, s: 1, m: 60, h: 3600, d: 86400, w: 604800 };

/** @param {string} key */
export const stated = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";

/** @param {Record<string, string>} changes where an empty value clears its key */
function changed(changes) {
  const next = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(changes)) value ? next.set(key, value) : next.delete(key);
  return `#${next}`;
}

/** @param {Record<string, string>} changes */
export function go(changes) {
  location.hash = changed(changes);
}

/** For a change that Back should skip, such as a letter of a search. @param {Record<string, string>} changes */
export function amend(changes) {
  location.replace(changed(changes));
}

/** How far back the view goes. `null` if what the URL says is no length. */
export function statedSeconds() {
  if (!stated("last")) return USUAL_SECONDS;
  const [, number, unit] = /^(\d+(?:\.\d+)?) *([smhdw]?)$/.exec(stated("last").trim().toLowerCase()) ?? [];
  const seconds = Math.round(Number(number) * SECONDS_IN[unit]);
  return seconds >= 1 && seconds <= LONGEST_SECONDS ? seconds : null;
}

export const lastSeconds = () => statedSeconds() ?? USUAL_SECONDS;

/** @param {import("./api.js").Range} range */
export function goToRange({ since, until }) {
  if (since < until) go({ since: `${since}`, until: `${until}` });
}
