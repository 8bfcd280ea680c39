// The lists and menus with which the daemon's page chooses what to show.

import { byId, element, percent, setText, showList, showMenu } from "./dom.js";
import { go, lastSeconds, stated } from "./state.js";

/** @import {Build, Served, Sessions} from "./api.js" */

/** @type {[number, string][]} */
const LENGTHS = [[300, "5 minutes"], [900, "15 minutes"], [3600, "hour"], [21600, "6 hours"], [86400, "day"], [604800, "week"]];
const NO_COMPARISON = { compare: "", base_since: "", base_until: "", build: "", base_build: "" };
/** What belongs to one session or service, and means nothing for the next. */
const NO_PLACE = { ...NO_COMPARISON, where: "", zoom: "", function: "" };

/** @typedef {{label: string, detail: string, isChosen: boolean, changes: Record<string, string> | null}} Choice */

/** @param {string} id @param {Choice[]} choices */
function showChoices(id, choices) {
  showList(byId(id), choices, {
    key: ({ label, changes }) => JSON.stringify([label, changes]),
    make: ({ label, changes }) =>
      element("button", [element("span", [label]), element("small")], { title: label, disabled: !changes, onclick: () => go(changes ?? {}) }),
    fill: (button, { detail, isChosen }) => {
      button.ariaPressed = `${isChosen}`;
      setText(button.children[1], detail);
    },
  });
}

/** @param {Sessions} sessions @param {string} chosen */
export function showSessions(sessions, chosen) {
  const others = { ...NO_PLACE, event: "", by: "", filter: "" };
  showChoices("sessions", sessions.map(([name, state]) => ({ label: name, detail: state, isChosen: name === chosen, changes: { ...others, session: name } })));
}

/** @param {Served} served */
export function showBreakdown({ keys, by, groups, is_selectable }) {
  const [isByService, all] = [by === "service_name", groups.reduce((sum, [, weight]) => sum + weight, 0)];
  const chosen = isByService ? stated("service") : stated("where");
  /** @param {string} value @returns {Record<string, string>} */
  const changesFor = (value) => (isByService ? { ...NO_PLACE, service: value } : { zoom: "", where: value });
  const choices = groups.map(([name, weight]) => {
    const value = isByService ? name : `${by}=${name}`;
    return { label: name, detail: percent(weight, all), isChosen: value === chosen, changes: is_selectable && name !== "-" ? changesFor(value) : null };
  });
  showMenu("by", keys.map((key) => [key, key]), by);
  showChoices("services", [{ label: "All", detail: "", isChosen: !chosen, changes: changesFor("") }, ...choices]);
}

/** @param {Served | undefined} served @param {Build[]} builds */
export function showRanges(served, builds) {
  const [seconds, isFixed] = [lastSeconds(), stated("since") || stated("until")];
  const lengths = LENGTHS.some(([length]) => length === seconds) ? LENGTHS : [...LENGTHS, /** @type {const} */ ([seconds, `${seconds} seconds`])];
  /** @type {[string, string][]} */
  const ranges = lengths.map(([length, label]) => [`${length}s`, `Last ${label}`]);
  showMenu("range", isFixed ? [...ranges, ["fixed", "Selected range"]] : ranges, isFixed ? "fixed" : `${seconds}s`);
  byId("range").onchange = () => go({ last: byId("range").value, since: "", until: "" });

  /** @type {Map<string, [string, Record<string, string>]>} */
  const ways = new Map([["", ["No comparison", {}]], ["before", ["Compare with the time before", { compare: "before" }]]]);
  if (served?.range) {
    const kept = { compare: "range", base_since: `${served.range.since}`, base_until: `${Math.min(served.range.until, served.now)}` };
    ways.set("range", [stated("compare") === "range" ? "Compare with the kept range" : "Keep this range, to compare another with", kept]);
  }
  for (const { exe, id, earlier_id } of builds) {
    ways.set(id, [`Compare ${exe} ${id.slice(0, 8)} with its last build`, { compare: id, build: id, base_build: earlier_id }]);
  }
  if (!ways.has(stated("compare"))) ways.set(stated("compare"), ["Compare two builds", {}]);
  showMenu("compare", [...ways].map(([value, [label]]) => [value, label]), stated("compare"));
  byId("compare").onchange = () => go({ ...NO_COMPARISON, ...ways.get(byId("compare").value)?.[1] });
}
