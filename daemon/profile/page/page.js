// Draws a view. All state is in the URL's fragment, and names reach the page only as text.

/**
 * @typedef {object} View
 * @property {string} title
 * @property {string} event what weights count
 * @property {boolean} is_time whether that is nanoseconds
 * @property {string[]} names
 * @property {number[][]} levels for each node its gap, total, own weight and name
 * @property {[string, number, number][]} functions name, own weight and total
 * @property {number} label_levels how many levels below the root are of services or threads, and not of functions
 * @property {number[] | null} calls for a search, every stack: for each node its parent, function and own weight
 * @property {Record<string, unknown>} accounting
 * @property {string[]} notes
 * @property {string} [session]
 * @property {[string, string][]} [sessions] name and state
 * @property {[string, number][]} [services] name and weight
 * @property {string[]} [events]
 * @property {Timeline | null} [timeline]
 */
/** @typedef {{since: number, until: number, step: number, values: number[]}} Timeline */
/** @typedef {{name: string, start: number, total: number, own: number, depth: number, parent?: Frame, children: Frame[]}} Frame */

const ROW_PIXELS = 20;
const REFRESH_MS = 5000;
const ASKED_OF_DAEMON = ["session", "service", "event", "last", "since", "until"];
/** Each with whether it is shown at zero too. @type {[string, string, boolean][]} */
const LOSSES = [
  ["lost", "lost", true],
  ["source_lost", "lost on the shared ring", true],
  ["pmu_throttled", "throttled by the PMU", true],
  ["filtered", "filtered", false],
  ["folded", "folded into [other]", false],
  ["truncated_stacks", "with truncated stacks", false],
  ["undecided", "of unknown cgroup or user", false],
  ["malformed", "malformed", false],
  ["sideband_lost", "side-band records lost", false],
  ["history_dropped", "not written to history", false],
];

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const state = () => new URLSearchParams(location.hash.slice(1));
/** @type {View | null} */
let view = JSON.parse(byId("view").textContent ?? "null");
const isServed = view === null;
let asked = "";
let isDragging = false;

/** @param {Record<string, string>} changes where an empty value clears its key */
function changed(changes) {
  const next = state();
  for (const [key, value] of Object.entries(changes)) value ? next.set(key, value) : next.delete(key);
  return `#${next}`;
}

/** @param {Record<string, string>} changes */
function go(changes) {
  location.hash = changed(changes);
}

/** @param {string} tag @param {(string | Node)[]} content @param {object} [properties] */
function element(tag, content, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...content);
  return made;
}

/** @param {number} part @param {number} whole */
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(2)}%`;
/** @param {number} weight */
const amount = (weight) => (view?.is_time ? `${(weight / 1e9).toFixed(2)} s` : weight.toLocaleString("en"));

/** @param {View} view @returns {Frame} */
function treeOf({ levels, names }) {
  /** @type {Frame[][]} */
  const rows = [];
  levels.forEach((numbers, depth) => {
    const above = rows[depth - 1] ?? [];
    rows.push([]);
    for (let at = 0, end = 0, owner = 0; at < numbers.length; at += 4) {
      const [gap, total, own, name] = numbers.slice(at, at + 4);
      const start = end + gap;
      while (above[owner + 1]?.start <= start) owner++;
      const frame = { name: names[name], start, total, own, depth, parent: above[owner], children: [] };
      frame.parent?.children.push(frame);
      rows[depth].push(frame);
      end = start + total;
    }
  });
  return rows[0][0];
}

/** @param {Frame} frame @returns {string[]} */
const pathOf = (frame) => (frame.parent ? [...pathOf(frame.parent), frame.name] : []);

/** @param {string} name */
function colourOf(name) {
  const hash = [...name].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 9973, 7);
  return `hsl(${12 + (hash % 38)} 90% ${64 + (hash % 11)}%)`;
}

/** @param {Frame} root @param {(frame: Frame) => boolean} matches */
function drawFlame(root, matches) {
  let focus = root;
  for (const name of state().get("zoom")?.split("\n") ?? []) {
    focus = focus.children.find((child) => child.name === name) ?? focus;
  }
  /** @type {Frame[]} */
  const shown = [focus];
  for (const frame of shown) shown.push(...frame.children.filter((child) => child.total > focus.total / 2000));
  for (let above = focus.parent; above; above = above.parent) shown.push(above);
  const boxes = shown.map((frame) => {
    const title = `${frame.name}\n${amount(frame.total)}, ${percent(frame.total, root.total)}; self ${amount(frame.own)}`;
    const onclick = () => go({ zoom: pathOf(frame).join("\n") });
    const box = element("div", [frame.name], { title, onclick, className: matches(frame) ? "match" : "" });
    Object.assign(box.style, {
      top: `${frame.depth * ROW_PIXELS}px`,
      left: percent(Math.max(0, frame.start - focus.start), focus.total),
      width: percent(Math.min(frame.total, focus.total), focus.total),
      background: matches(frame) ? "#c9a0ff" : frame.depth < focus.depth || frame === root ? "#ccc" : colourOf(frame.name),
    });
    return box;
  });
  byId("flame").replaceChildren(...(root.total ? boxes : ["No samples in this range yet."]));
  byId("flame").style.height = `${(1 + Math.max(...shown.map((frame) => frame.depth))) * ROW_PIXELS}px`;
}

/** The weight of the stacks that have a matching function. @param {number[]} calls @param {boolean[]} isMatch for each function */
function matchedWeight(calls, isMatch) {
  const isUnderMatch = [false];
  let sum = 0;
  for (let at = 0; at < calls.length; at += 3) {
    const isUnder = isUnderMatch[calls[at]] || isMatch[calls[at + 1]];
    isUnderMatch.push(isUnder);
    if (isUnder) sum += calls[at + 2];
  }
  return sum;
}

/** @param {View} view */
function drawProfile(view) {
  const [root, search] = [treeOf(view), state().get("search") ?? ""];
  const isMatch = view.functions.map(([name]) => name.toLowerCase().includes(search.toLowerCase()));
  const found = view.functions.filter((_, index) => isMatch[index]);
  const names = new Set(search ? found.map(([name]) => name) : []);
  byId("search").value = search;
  byId("matched").textContent = search && view.calls ? `${percent(matchedWeight(view.calls, isMatch), root.total)} of ${view.event} matches.` : "";
  drawFlame(root, (frame) => frame.depth > view.label_levels && names.has(frame.name));
  const rows = found.slice(0, 50).map(([name, own, total]) => {
    const cells = [percent(own, root.total), amount(own), percent(total, root.total), name];
    return element("tr", cells.map((cell) => element("td", [cell])), { onclick: () => go({ search: name }) });
  });
  byId("functions").replaceChildren(...rows);
}

/** @param {View} view */
function drawAccounting({ accounting, notes }) {
  /** @param {string} key */
  const count = (key) => Number(accounting[key] ?? 0);
  const losses = LOSSES.filter(([key, , always]) => always || count(key)).map(([key, label, always]) =>
    element("span", [`, ${count(key).toLocaleString("en")} ${label}`], { className: always && count(key) ? "loss" : "" }));
  byId("accounting").replaceChildren(`${count("samples").toLocaleString("en")} samples`, ...losses);
  byId("notes").replaceChildren(...notes.map((note) => element("li", [note])));
}

/** @param {Timeline} timeline */
function drawTimeline({ since, until, step, values }) {
  const [chart, span, most] = [byId("timeline"), until - since, Math.max(...values)];
  /** @param {HTMLElement} bar @param {number} from @param {number} to */
  const place = (bar, from, to) => Object.assign(bar.style, { left: percent(from - since, span), width: percent(to - from, span) });
  const bars = values.flatMap((value, index) => {
    const bar = element("div", []);
    place(bar, since + index * step, since + (index + 0.9) * step).height = percent(value, most);
    return value ? [bar] : [];
  });
  chart.replaceChildren(...bars);
  byId("axis").replaceChildren(...[0, 0.5, 1].map((at) => element("span", [new Date(since + at * span).toLocaleString()])));
  /** @param {PointerEvent} event */
  const timeAt = (event) => Math.round(since + (span * (event.clientX - chart.getBoundingClientRect().left)) / chart.clientWidth);
  chart.onpointerdown = (down) => {
    const chosen = chart.appendChild(element("div", [], { className: "chosen" }));
    /** @param {PointerEvent} event */
    const ends = (event) => [timeAt(down), timeAt(event)].sort((a, b) => a - b);
    chart.setPointerCapture(down.pointerId);
    isDragging = true;
    chart.onpointermove = (move) => place(chosen, ends(move)[0], ends(move)[1]);
    chart.onpointerup = (up) => {
      [isDragging, chart.onpointermove, chart.onpointerup] = [false, null, null];
      chosen.remove();
      if (Math.abs(up.clientX - down.clientX) > 3) go({ since: `${ends(up)[0]}`, until: `${ends(up)[1]}`, last: "" });
    };
  };
}

/** @param {string} label @param {string} detail @param {boolean} isChosen @param {Record<string, string>} changes */
function choice(label, detail, isChosen, changes) {
  const onclick = () => go({ ...changes, zoom: "" });
  return element("button", [element("span", [label]), element("small", [detail])], { title: label, ariaPressed: `${isChosen}`, onclick });
}

/** @param {View} view */
function drawChoices({ session, sessions = [], services = [], events = [], event, timeline }) {
  const [service, all] = [state().get("service") ?? "", services.reduce((sum, [, weight]) => sum + weight, 0)];
  byId("sessions").replaceChildren(...sessions.map(([name, stage]) => choice(name, stage, name === session, { session: name, service: "", event: "" })));
  byId("services").replaceChildren(
    choice("All", "", !service, { service: "" }),
    ...services.map(([name, weight]) => choice(name, percent(weight, all), name === service, { service: name })));
  if (document.activeElement !== byId("event")) {
    byId("event").replaceChildren(...[...events, "samples"].map((name) => new Option(name, name, false, name === event)));
  }
  byId("range").value = state().has("since") ? "" : (state().get("last") ?? "15");
  byId("range").value ||= "";
  byId("range").hidden = byId("history").hidden = !timeline;
  if (timeline && !isDragging) drawTimeline(timeline);
}

/** @param {boolean} isRefresh */
async function show(isRefresh) {
  const parameters = new URLSearchParams([...state()].filter(([key]) => ASKED_OF_DAEMON.includes(key)));
  if (state().get("search")) parameters.set("searchable", "true");
  const query = `api/view?${parameters}`;
  if (isServed && (isRefresh || query !== asked)) {
    asked = query;
    const token = new URLSearchParams(location.search).get("token");
    try {
      const answer = await fetch(location.origin + location.pathname + query, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
      const text = await answer.text();
      if (query !== asked) return;
      if (!answer.ok) throw new Error(text);
      view = JSON.parse(text);
      byId("error").hidden = true;
    } catch (error) {
      Object.assign(byId("error"), { hidden: false, textContent: `This view is not up to date. ${error}` });
    }
  }
  if (!view) return;
  byId("title").textContent = view.title;
  document.title = `${view.title} - cgperf`;
  drawAccounting(view);
  drawProfile(view);
  if (isServed) drawChoices(view);
}

/** Long ranges cost the host more, and change less. */
async function refresh() {
  if (!document.hidden && !state().has("until")) await show(true);
  setTimeout(refresh, REFRESH_MS * Math.max(1, Number(state().get("last")) / 15));
}

document.body.classList.toggle("standalone", !isServed);
byId("search").oninput = () => location.replace(changed({ search: byId("search").value }));
byId("event").onchange = () => go({ event: byId("event").value });
byId("range").onchange = () => go({ last: byId("range").value, since: "", until: "" });
addEventListener("hashchange", () => show(false));
show(false);
if (isServed) setTimeout(refresh, REFRESH_MS);
