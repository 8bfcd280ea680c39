// A service's CPU, waiting and memory over time, to choose a range from.

import { amount, byId, clock, element, ZONE } from "./dom.js";
import { goToRange, stated } from "./state.js";

/** @import {Lane, Range, Timeline} from "./api.js" */

const LEAST_DRAG_PIXELS = 3;
/** The history cuts at multiples of this. */
const SLOT_MS = 10;

/** @type {Timeline | null} */
let timeline = null;

/** @param {HTMLElement} mark @param {Range} range @param {Range} whole */
function place(mark, { since, until }, whole) {
  const share = 100 / (whole.until - whole.since);
  Object.assign(mark.style, { left: `${(since - whole.since) * share}%`, width: `${(until - since) * share}%` });
  return mark;
}

/** @param {string} className @param {string} title @param {Range} range @param {Range} whole */
const markOf = (className, title, range, whole) => place(element("div", [], { className, title }), range, whole);

/** @param {Timeline} whole @param {number} index */
const stepOf = ({ since, step }, index) => ({ since: since + index * step, until: since + (index + 1) * step });

/** @param {string} title @param {string} scale @param {HTMLElement[]} marks */
const laneOf = (title, scale, marks) => element("div", [...marks, element("span", [`${title}, up to ${scale}`])], { className: "lane" });

/** @param {Lane} lane @param {Timeline} whole */
function rateLane({ title, unit, values }, whole) {
  const most = values.reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0);
  const bars = values.map((value, index) => {
    const step = stepOf(whole, index);
    if (value === null) return markOf("gap", `${clock(step.since)}: nothing was recorded`, step, whole);
    const bar = markOf("bar", `${clock(step.since)}: ${amount(value, "")} ${unit}`, step, whole);
    bar.style.height = `${(100 * value) / (most || 1)}%`;
    return bar;
  });
  return laneOf(title, `${amount(most, "")} ${unit}`, bars);
}

/** A level, of which there are only some readings. @param {Timeline} whole */
function memoryLane(whole) {
  const most = whole.memory.reduce((most, [, bytes]) => Math.max(most, bytes), 0);
  const dots = whole.memory.map(([time, bytes]) => {
    const dot = markOf("dot", `${clock(time)}: ${amount(bytes, "bytes")}`, { since: time, until: time }, whole);
    dot.style.bottom = `${(70 * bytes) / (most || 1)}%`;
    return dot;
  });
  return laneOf("Anonymous memory", amount(most, "bytes"), dots);
}

/** @param {Timeline | null} next @param {Range | null} baseline */
export function showTimeline(next, baseline) {
  timeline = next;
  if (!next) {
    byId("lanes").replaceChildren();
    return byId("axis").replaceChildren();
  }
  const chosen = { since: Number(stated("since")) || next.since, until: Number(stated("until")) || next.until };
  byId("lanes").replaceChildren(
    ...next.lanes.map((lane) => rateLane(lane, next)),
    ...(next.memory.length ? [memoryLane(next)] : []),
    ...next.throttled.map((index) => markOf("throttled", "Held back by its CPU quota", stepOf(next, index), next)),
    ...next.builds.map(({ exe, id, since }) => markOf("build", `A new build of ${exe}: ${id}`, { since, until: since }, next)),
    ...(stated("since") || stated("until") ? [markOf("chosen", "", chosen, next)] : []),
    ...(baseline ? [markOf("baseline", "", baseline, next)] : []),
  );
  const times = [0, 0.5, 1].map((part) => clock(next.since + part * (next.until - next.since)));
  byId("axis").replaceChildren(...times.map((time, index) => element("span", [index === 2 ? `${time} ${ZONE}` : time])));
}

/**
 * Lets a drag over `surface` choose a range.
 * @param {HTMLElement} surface
 * @param {(across: number, down: number) => Range | null} timeAt given parts of its width and height
 * @param {(range: Range | null) => void} preview
 */
export function onDrag(surface, timeAt, preview) {
  surface.onpointerdown = (down) => {
    /** @param {PointerEvent} event */
    const at = ({ clientX, clientY }) => {
      const { left, top, width, height } = surface.getBoundingClientRect();
      const [across, below] = [(clientX - left) / width, (clientY - top) / height].map((part) => Math.min(0.9999, Math.max(0, part)));
      return timeAt(across, below);
    };
    const start = at(down);
    /** @param {PointerEvent} event */
    const rangeTo = (event) => {
      const end = at(event);
      return start && end && { since: Math.min(start.since, end.since), until: Math.max(start.until, end.until) };
    };
    /** @param {PointerEvent} event */
    const finish = (event) => {
      [surface.onpointermove, surface.onpointerup, surface.onpointercancel] = [null, null, null];
      preview(null);
      const range = rangeTo(event);
      const hasMoved = Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > LEAST_DRAG_PIXELS;
      if (range && hasMoved && event.type === "pointerup") goToRange(range);
    };
    surface.setPointerCapture(down.pointerId);
    [surface.onpointermove, surface.onpointerup, surface.onpointercancel] = [(move) => preview(rangeTo(move)), finish, finish];
  };
}

export function setUpTimeline() {
  /** @param {number} across */
  const timeAt = (across) => {
    if (!timeline) return null;
    const exact = Math.min(timeline.now, timeline.since + across * (timeline.until - timeline.since));
    const time = SLOT_MS * Math.floor(exact / SLOT_MS);
    return { since: time, until: time };
  };
  onDrag(byId("timeline"), timeAt, (range) => {
    byId("dragged").hidden = !range;
    if (range && timeline) place(byId("dragged"), range, timeline);
  });
}
