// A heat map with a column for each second, in which short spikes and rhythms stand out.

import { byId, clock, setText } from "./dom.js";
import { stated } from "./state.js";
import { onDrag } from "./timeline.js";

/** @import {Heat, Range} from "./api.js" */

const COLUMN_MS = 1000;

/** @type {Heat | null} */
let heat = null;

/** One pixel for each cell, which the style sheet stretches. @param {Range | null} chosen */
function paint(chosen) {
  const canvas = /** @type {HTMLCanvasElement} */ (document.getElementById("heat"));
  const pen = canvas.getContext("2d");
  pen?.clearRect(0, 0, canvas.width, canvas.height);
  if (!heat || !pen) return;
  const { since, step, values } = heat;
  const [rows, most] = [COLUMN_MS / step, values.reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0)];
  [canvas.width, canvas.height] = [Math.ceil(values.length / rows), rows];
  values.forEach((value, index) => {
    const time = since + index * step;
    const isChosen = chosen && time >= chosen.since && time < chosen.until;
    pen.fillStyle = value === null ? "#8884" : `hsl(${isChosen ? 215 : 15} 90% 50% / ${(isChosen ? 0.15 : 0) + value / (most || 1)})`;
    pen.fillRect(Math.floor(index / rows), index % rows, 1, 1);
  });
}

/** @param {Heat | null} next @param {string} trouble */
export function showHeat(next, trouble) {
  heat = next;
  const coarse = next?.is_coarse ? " Only sums are left of some of it, which are spread evenly." : "";
  const about = next && `${clock(next.since)} to ${clock(next.until)}: a second from top to bottom. Drag to choose a range.${coarse}`;
  setText(byId("heat-state"), trouble || about || "Loading…");
  paint(stated("until") ? { since: Number(stated("since")), until: Number(stated("until")) } : null);
}

export function setUpHeat() {
  /** @param {number} across @param {number} down */
  const cellAt = (across, down) => {
    if (!heat) return null;
    const rows = COLUMN_MS / heat.step;
    const index = Math.floor(across * Math.ceil(heat.values.length / rows)) * rows + Math.floor(down * rows);
    const since = heat.since + Math.min(index, heat.values.length - 1) * heat.step;
    return { since, until: since + heat.step };
  };
  onDrag(byId("heat"), cellAt, paint);
}
