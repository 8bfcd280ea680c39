// Sums over a tree of frames.

/** @import {Relatives, Tree} from "./api.js" */

/** That of what is shown, and of what it is compared with. @typedef {[number, number]} Weights */
/**
 * @typedef {object} Frame
 * @property {string} name
 * @property {string} kind
 * @property {Frame | null} parent
 * @property {number} depth
 * @property {Weights} own
 * @property {Weights} total
 * @property {Map<string, Frame>} children
 * @property {Frame[]} [ordered] its children, once they have been asked for
 * @property {Path[]} [paths] in an inverted tree, those that its children are yet to be made of
 */
/** A stack that is being followed from its leaf. @typedef {{next: Frame | null, weights: Weights}} Path */
/** @typedef {{name: string, own: Weights, total: Weights}} Sums */

/** @param {string} name @param {string} kind @param {Frame | null} parent @returns {Frame} */
const newFrame = (name, kind, parent) => ({ name, kind, parent, depth: (parent?.depth ?? -1) + 1, own: [0, 0], total: [0, 0], children: new Map() });

/** @param {Frame} parent @param {string} name @param {string} kind */
function childNamed(parent, name, kind) {
  const child = parent.children.get(name) ?? newFrame(name, kind, parent);
  parent.children.set(name, child);
  return child;
}

/** @param {Weights} sum @param {Weights} more */
function add(sum, more) {
  sum[0] += more[0];
  sum[1] += more[1];
}

/** @param {Frame | null} frame @returns {frame is Frame} */
export const isCode = (frame) => frame !== null && frame.kind !== "label";

/** All frames, of which the root is the first and each comes before its children. @param {Tree[]} trees one, or two to compare @param {string} event */
export function framesOf(trees, event) {
  const all = [newFrame("total", "label", null)];
  trees.forEach(({ names, parents, name_of, own }, side) => {
    const frames = [all[0]];
    for (let node = 1; node < parents.length; node++) {
      const parent = frames[parents[node]];
      const known = parent.children.size;
      frames.push(childNamed(parent, ...names[name_of[node]]));
      if (parent.children.size > known) all.push(frames[node]);
    }
    own[event]?.forEach((weight, node) => {
      frames[node].own[side] += weight;
    });
  });
  for (const frame of all.toReversed()) {
    add(frame.total, frame.own);
    if (frame.parent) add(frame.parent.total, frame.total);
  }
  return all;
}

/** Leaves under the root, and their callers under them. It grows as it is looked at. @param {Frame[]} all */
export function inverted(all) {
  const paths = all.filter((frame) => frame.own[0] || frame.own[1]).map((frame) => ({ next: frame, weights: frame.own }));
  return { ...newFrame("total", "label", null), total: all[0].total, paths };
}

/** By name. @param {Frame} frame */
export function childrenOf(frame) {
  for (const { next, weights } of frame.paths ?? []) {
    if (next?.parent) {
      const child = childNamed(frame, next.name, next.kind);
      add(child.total, weights);
      if (!frame.parent) add(child.own, weights);
      child.paths ??= [];
      child.paths.push({ next: next.parent, weights });
    }
  }
  frame.paths = undefined;
  frame.ordered ??= [...frame.children.values()].filter((child) => child.total[0] > 0).sort((a, b) => (a.name < b.name ? -1 : 1));
  return frame.ordered;
}

/** @param {Frame} frame */
export function pathOf(frame) {
  const names = [];
  for (let at = frame; at.parent; at = at.parent) names.push(at.name);
  return names.reverse();
}

/** As far as the tree has it. @param {Frame} root @param {string[]} path */
export function frameAt(root, path) {
  let frame = root;
  for (const name of path) {
    childrenOf(frame);
    const child = frame.children.get(name);
    if (!child?.total[0]) break;
    frame = child;
  }
  return frame;
}

/** Each function's, where recursion adds to the total once. @param {Frame} root */
export function functionsOf(root) {
  /** @type {Map<string, Sums & {open: number}>} */
  const functions = new Map();
  /** @type {(Frame | {open: number})[]} */
  const next = [root];
  for (let item = next.pop(); item; item = next.pop()) {
    if ("open" in item) {
      item.open--;
      continue;
    }
    if (isCode(item)) {
      const sums = functions.get(item.name) ?? { name: item.name, own: [0, 0], total: [0, 0], open: 0 };
      functions.set(item.name, sums);
      add(sums.own, item.own);
      if (sums.open++ === 0) add(sums.total, item.total);
      next.push(sums);
    }
    for (const child of /** @type {Frame} */ (item).children.values()) next.push(child);
  }
  return [...functions.values()].filter(({ total }) => total[0] || total[1]);
}

/** Those that pass, and have no caller that does. @param {Frame} root @param {(frame: Frame) => boolean} test */
export function outermost(root, test) {
  const [found, next] = [/** @type {Frame[]} */ ([]), [root]];
  for (let frame = next.pop(); frame; frame = next.pop()) {
    if (test(frame)) found.push(frame);
    else for (const child of frame.children.values()) next.push(child);
  }
  return found;
}

/** Sums by name, heaviest first. @param {[string, number][]} weights @returns {[string, number][]} */
export function ranked(weights) {
  /** @type {Map<string, number>} */
  const sums = new Map();
  for (const [name, weight] of weights) if (weight) sums.set(name, (sums.get(name) ?? 0) + weight);
  return [...sums].sort((a, b) => b[1] - a[1]);
}

/** As the daemon has them: callers of its outermost call, and callees of its innermost. @param {Frame[]} all @param {string} name @returns {Omit<Relatives, "lines">} */
export function relativesOf(all, name) {
  /** @param {Frame} frame */
  const isIt = (frame) => frame.kind !== "label" && frame.name === name;
  /** @type {Map<Frame | null, string>} */
  const calleeOf = new Map();
  for (const frame of all) {
    const inherited = frame.parent && isIt(frame.parent) ? frame.name : calleeOf.get(frame.parent);
    if (isIt(frame) || inherited !== undefined) calleeOf.set(frame, isIt(frame) ? name : (inherited ?? ""));
  }
  return {
    callers: ranked(outermost(all[0], isIt).map(({ parent, total }) => [isCode(parent) ? parent.name : "[root]", total[0]])),
    callees: ranked([...calleeOf].map(([frame, callee]) => [callee, frame?.own[0] ?? 0])),
  };
}
