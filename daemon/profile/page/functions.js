// The table of functions, and one function's callers, callees and lines.

import { amount, byId, element, percent, setText, showList } from "./dom.js";
import { go, stated } from "./state.js";

/** @import {Relatives} from "./api.js" */
/** @import {Sums, Weights} from "./tree.js" */

const MOST_ROWS = 50;
const MOST_RELATIVES = 20;

/** A link, whose text can be selected as any other. @param {string} name */
function linkTo(name) {
  const open = () => getSelection()?.toString() || go({ function: name });
  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => event.key !== "Enter" || go({ function: name });
  return element("span", [name], { role: "link", tabIndex: 0, onclick: open, onkeydown });
}

/** @param {string} id @param {{name: string, figures: string[]}[]} rows @param {boolean} hasLinks */
function showRows(id, rows, hasLinks) {
  showList(byId(id), rows, {
    key: ({ name, figures }) => `${figures.length} ${name}`,
    make: ({ name, figures }) => element("tr", [...figures.map(() => element("td")), element("td", [hasLinks ? linkTo(name) : name])]),
    fill: (row, { figures }) => {
      for (const [column, figure] of figures.entries()) setText(row.children[column], figure);
    },
  });
}

/**
 * @param {Sums[]} functions
 * @param {{whole: Weights, unit: string, isComparison: boolean, seconds: Weights | null}} profile `seconds` where rates can be compared
 */
export function showFunctions(functions, { whole, unit, isComparison, seconds }) {
  const column = stated("sort") === "total" ? "total" : "own";
  /** @param {Sums} sums */
  const change = (sums) => sums[column][0] / (whole[0] || 1) - sums[column][1] / (whole[1] || 1);
  /** @param {Sums} sums */
  const rank = (sums) => (isComparison ? Math.abs(change(sums)) : sums[column][0]);
  /** @param {number} number @param {string} text */
  const signed = (number, text) => (number > 0 ? `+${text}` : text);
  /** @param {Sums} sums */
  const figuresOf = (sums) => {
    const [now, before] = sums[column];
    if (!isComparison) return [percent(sums.own[0], whole[0]), amount(sums.own[0], unit), percent(sums.total[0], whole[0])];
    const rise = seconds ? now / seconds[0] - before / seconds[1] : 0;
    return [percent(before, whole[1]), percent(now, whole[0]), signed(change(sums), percent(change(sums), 1)), seconds ? signed(rise, amount(rise, unit)) : ""];
  };
  const heading = isComparison ? ["Before", "Now", "Change", seconds ? "A second" : "", "Function"] : ["Self", "", "Total", "Function"];
  byId("heading").replaceChildren(...heading.map((title) => element("th", [title])));
  const top = functions.toSorted((a, b) => rank(b) - rank(a) || b.total[0] - a.total[0]).slice(0, MOST_ROWS);
  showRows("functions", top.map((sums) => ({ name: sums.name, figures: figuresOf(sums) })), true);
  setText(byId("more"), functions.length > top.length ? "A search finds the other functions." : "");
}

/** Shares are of all that is shown. @param {Relatives | null} relatives @param {string} trouble @param {number} whole @param {string} unit */
export function showRelatives(relatives, trouble, whole, unit) {
  byId("function").hidden = !stated("function");
  setText(byId("function-name"), stated("function"));
  setText(byId("function-state"), trouble || (relatives ? (relatives.callers.length ? "" : "No stack has it here.") : "Loading…"));
  for (const part of /** @type {const} */ (["callers", "callees", "lines"])) {
    const weights = relatives?.[part] ?? [];
    const rest = weights.slice(MOST_RELATIVES).reduce((sum, [, weight]) => sum + weight, 0);
    const shown = [...weights.slice(0, MOST_RELATIVES), ...(rest ? [/** @type {const} */ (["(others)", rest])] : [])];
    showRows(part, shown.map(([name, weight]) => ({ name, figures: [percent(weight, whole), amount(weight, unit)] })), part !== "lines");
  }
}
