// One view, or two that are compared: its flame graph, its functions, and the search through both.

import { byId, percent, setText, showMenu } from "./dom.js";
import { pointAt, showFlame, zoomedFrame } from "./flame.js";
import { showFunctions, showRelatives } from "./functions.js";
import { stated } from "./state.js";
import { childrenOf, framesOf, functionsOf, inverted, isCode, outermost, ranked, relativesOf } from "./tree.js";

/** @import {Relatives, View} from "./api.js" */
/** @import {Frame, Sums, Weights} from "./tree.js" */

/** All that is worked out once for each answer. @type {{views: View[], event: string, frames: Frame[], functions: Sums[], upsideDown?: Frame} | null} */
let summed = null;
/** The search that has been scrolled to. */
let sought = "";

/** The daemon's own sums take the place of those of a tree that lacks frames. @param {View[]} views @param {Frame} root */
function exactFunctions(views, root) {
  const all = new Map(functionsOf(root).map((sums) => [sums.name, sums]));
  views.forEach(({ functions }, side) => {
    for (const sums of functions ? all.values() : []) [sums.own[side], sums.total[side]] = [0, 0];
    for (const [name, own, total] of functions ?? []) {
      const sums = all.get(name) ?? { name, own: [0, 0], total: [0, 0], open: 0 };
      [sums.own[side], sums.total[side]] = [own, total];
      all.set(name, sums);
    }
  });
  return [...all.values()].filter(({ total }) => total[0] || total[1]);
}

/** @param {View[]} views @param {string} event */
function sum(views, event) {
  if (summed?.event !== event || views.length !== summed.views.length || views.some((view, side) => view !== summed?.views[side])) {
    const frames = framesOf(views.map((view) => view.tree), event);
    summed = { views, event, frames, functions: exactFunctions(views, frames[0]) };
  }
  return summed;
}

/** @param {View} view @param {string} event @param {Frame[]} frames @returns {Relatives} */
function savedRelatives({ events, lines = [] }, event, frames) {
  const [name, column] = [stated("function"), events.findIndex((it) => it.name === event)];
  const own = lines.filter(([owner]) => owner === name);
  return { ...relativesOf(frames, name), lines: ranked(own.map(([, line, weights]) => [line, weights[column]])) };
}

/** @param {(frame: Frame) => boolean} matches */
function scrollToMatch(matches) {
  const zoomed = zoomedFrame();
  if (!zoomed) return;
  childrenOf(zoomed);
  const found = outermost(zoomed, matches).filter((frame) => frame.total[0]);
  if (found.length) pointAt(found.reduce((best, frame) => (frame.total[0] > best.total[0] ? frame : best)));
}

/**
 * @param {View[]} views none, one, or one and what it is compared with
 * @param {{value: Relatives | null, trouble: string} | null} asked the function's relatives, where a daemon gives them
 */
export function showProfile(views, asked) {
  const [view, search] = [views.at(0), stated("search").toLowerCase()];
  byId("profile").hidden = !view;
  if (!view) return showFlame(null);
  const event = Object.hasOwn(view.tree.own, stated("event")) ? stated("event") : view.event;
  const [profile, unit] = [sum(views, event), view.events.find(({ name }) => name === event)?.unit ?? "count"];
  const [root, isComparison] = [profile.frames[0], views.length > 1];
  showMenu("event", view.events.map(({ name }) => [name, name]), event);

  /** @param {{name: string}} named */
  const isFound = ({ name }) => name.toLowerCase().includes(search);
  /** @param {Frame} frame */
  const matches = (frame) => search !== "" && isCode(frame) && isFound(frame);
  if (stated("inverted")) profile.upsideDown ??= inverted(profile.frames);
  showFlame({ root: stated("inverted") ? (profile.upsideDown ?? root) : root, unit, isComparison, matches });
  const matched = search ? outermost(root, matches).reduce((sum, frame) => sum + frame.total[0], 0) : 0;
  const least = view.functions ? "At least " : "";
  setText(byId("matched"), search ? `${least}${percent(matched, root.total[0])} of ${event} matches.` : "");
  if (search !== sought) scrollToMatch(matches);
  sought = search;

  // Each build ran for only a part of the range.
  const seconds = isComparison && !stated("build") ? /** @type {Weights} */ (views.map((it) => it.served?.seconds || 1)) : null;
  showFunctions(profile.functions.filter(isFound), { whole: root.total, unit, isComparison, seconds });
  const relatives = asked ? asked.value : stated("function") ? savedRelatives(view, event, profile.frames) : null;
  showRelatives(relatives, asked?.trouble ?? "", root.total[0], unit);
}
