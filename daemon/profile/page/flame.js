// The flame graph. Only what is in sight and wide enough to see has an element.

import { amount, byId, element, percent, setText } from "./dom.js";
import { go, stated } from "./state.js";
import { childrenOf, frameAt, isCode, pathOf } from "./tree.js";

/** @import {Frame} from "./tree.js" */

const ROW_PIXELS = 20;
const NARROWEST_PIXELS = 2;
/** Rows that are drawn beyond those in sight. */
const SPARE_ROWS = 8;
/** @type {Record<string, number>} */
const HUES = { native: 38, kernel: 8, python: 205, java: 135, javascript: 75, jit: 175 };

/** @typedef {{root: Frame, unit: string, isComparison: boolean, matches: (frame: Frame) => boolean}} Flame */
/** @type {Flame | null} */
let flame = null;
/** The path of the frame that the keys are on. @type {string[]} */
let cursor = [];

/** @param {Frame} root */
const zoomedIn = (root) => frameAt(root, stated("zoom") ? stated("zoom").split("\n") : []);

/** @param {Frame} frame @param {Frame} root */
const changeOfShare = (frame, root) => frame.total[0] / (root.total[0] || 1) - frame.total[1] / (root.total[1] || 1);

/** @param {Frame} frame @param {Flame} flame */
function colourOf(frame, { root, isComparison, matches }) {
  if (matches(frame)) return "#d0a8ff";
  if (isComparison) {
    const change = changeOfShare(frame, root) / (frame.total[0] / root.total[0]);
    return `hsl(${change > 0 ? 5 : 215} 85% ${92 - 28 * Math.min(1, Math.abs(change))}%)`;
  }
  if (!(frame.kind in HUES)) return "#d4d4d4";
  const hash = [...frame.name].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 9973, 7);
  return `hsl(${HUES[frame.kind] - 6 + (hash % 13)} 80% ${66 + (hash % 11)}%)`;
}

/** @param {Frame} frame @param {Flame} flame */
function figuresOf(frame, { root, unit, isComparison }) {
  const before = isComparison ? `; before ${percent(frame.total[1], root.total[1])}` : "";
  return `${amount(frame.total[0], unit)}, ${percent(frame.total[0], root.total[0])}; self ${amount(frame.own[0], unit)}${before}`;
}

/** Each with its left edge and its width, as parts of the whole. Those on the way to `kept` are there however narrow. @param {Frame} zoomed @param {Frame} kept @param {number} narrowest */
function layOut(zoomed, kept, narrowest) {
  const [boxes, onTheWay] = [[{ frame: zoomed, left: 0, width: 1 }], new Set()];
  for (let at = /** @type {Frame | null} */ (kept); at; at = at.parent) onTheWay.add(at);
  for (const { frame, left } of boxes) {
    let edge = left;
    for (const child of childrenOf(frame)) {
      const width = child.total[0] / zoomed.total[0];
      if (width >= narrowest || onTheWay.has(child)) boxes.push({ frame: child, left: edge, width });
      edge += width;
    }
  }
  for (let above = zoomed.parent; above; above = above.parent) boxes.push({ frame: above, left: 0, width: 1 });
  return boxes;
}

function redraw() {
  const [view, sheet, shown] = [byId("flame"), byId("frames"), flame];
  byId("chosen").hidden = !shown?.root.total[0];
  if (!shown?.root.total[0]) {
    sheet.style.height = "";
    view.removeAttribute("aria-activedescendant");
    return sheet.replaceChildren(shown ? "No samples in this range." : "");
  }
  const [zoomed, chosen] = [zoomedIn(shown.root), frameAt(shown.root, cursor)];
  const boxes = layOut(zoomed, chosen, NARROWEST_PIXELS / (view.clientWidth || 1));
  sheet.style.height = `${(1 + boxes.reduce((most, { frame }) => Math.max(most, frame.depth), 0)) * ROW_PIXELS}px`;
  const [first, last] = [view.scrollTop / ROW_PIXELS - SPARE_ROWS, (view.scrollTop + view.clientHeight) / ROW_PIXELS + SPARE_ROWS];
  const drawn = document.createDocumentFragment();
  for (const { frame, left, width } of boxes.filter(({ frame }) => (frame.depth >= first && frame.depth <= last) || frame === chosen)) {
    const box = element("div", [frame.name], { role: "option", title: `${frame.name}\n${figuresOf(frame, shown)}`, onclick: () => zoomTo(frame) });
    box.classList.toggle("match", shown.matches(frame));
    box.classList.toggle("above", frame.depth < zoomed.depth);
    box.dataset.kind = frame.kind;
    if (frame === chosen) Object.assign(box, { id: "cursor", ariaSelected: "true" });
    box.style.cssText = `top: ${frame.depth * ROW_PIXELS}px; left: ${100 * left}%; width: ${100 * width}%; background: ${colourOf(frame, shown)}`;
    drawn.append(box);
  }
  sheet.replaceChildren(drawn);
  view.setAttribute("aria-activedescendant", "cursor");
  setText(byId("chosen-name"), chosen.name);
  setText(byId("chosen-figures"), figuresOf(chosen, shown));
  Object.assign(byId("inspect"), { hidden: !isCode(chosen), onclick: () => go({ function: chosen.name }) });
}

/** Puts the cursor on a frame, and brings that into sight. @param {Frame} frame */
export function pointAt(frame) {
  const [view, top] = [byId("flame"), frame.depth * ROW_PIXELS];
  cursor = pathOf(frame);
  redraw();
  view.scrollTop = Math.min(top, Math.max(view.scrollTop, top + 2 * ROW_PIXELS - view.clientHeight));
}

/** @param {Frame} frame */
function zoomTo(frame) {
  cursor = pathOf(frame);
  go({ zoom: cursor.join("\n") });
}

export function zoomToCursor() {
  if (flame) zoomTo(frameAt(flame.root, cursor));
}

/** The frame that the graph is zoomed to. */
export const zoomedFrame = () => flame && zoomedIn(flame.root);

/** @param {KeyboardEvent} event */
function onFlameKey(event) {
  if (!flame || event.altKey || event.ctrlKey || event.metaKey) return;
  const [frame, zoomed] = [frameAt(flame.root, cursor), zoomedIn(flame.root)];
  const siblings = frame.parent && frame.depth > zoomed.depth ? childrenOf(frame.parent) : [];
  const widest = () => childrenOf(frame).reduce((best, child) => (best === frame || child.total[0] > best.total[0] ? child : best), frame);
  /** @type {Record<string, () => void>} */
  const actions = {
    ArrowUp: () => pointAt(frame.parent ?? frame),
    ArrowDown: () => pointAt(frame.depth < zoomed.depth ? frameAt(frame, [pathOf(zoomed)[frame.depth]]) : widest()),
    ArrowLeft: () => pointAt(siblings[siblings.indexOf(frame) - 1] ?? frame),
    ArrowRight: () => pointAt(siblings[siblings.indexOf(frame) + 1] ?? frame),
    Enter: () => zoomTo(frame),
    Escape: () => go({ zoom: "" }),
    c: () => byId("inspect").hidden || byId("inspect").click(),
  };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

/** @param {Flame | null} next */
export function showFlame(next) {
  flame = next;
  const zoomed = next ? pathOf(zoomedIn(next.root)) : [];
  if (zoomed.some((name, depth) => depth < cursor.length && cursor[depth] !== name)) cursor = zoomed;
  const kinds = next?.isComparison ? { "share grew": 5, "share fell": 215 } : HUES;
  const keys = Object.entries(kinds).map(([name, hue]) => element("span", [name], { className: "key", style: `border-color: hsl(${hue} 80% 68%)` }));
  byId("legend").replaceChildren(...(next ? keys : []));
  redraw();
}

export function setUpFlame() {
  cursor = stated("zoom") ? stated("zoom").split("\n") : [];
  byId("flame").onkeydown = onFlameKey;
  byId("flame").onscroll = redraw;
  addEventListener("resize", redraw);
}
