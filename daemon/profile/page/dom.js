// Elements and numbers. Names reach the page only as text.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} tag @param {(string | Node)[]} [content] @param {object} [properties] */
export function element(tag, content = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...content);
  return made;
}

/** Leaves text that has not changed alone, so that it stays selected. @param {Element} node @param {string} text */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Gives a parent one child for each item. Those that it has are kept, and so is the focus in them.
 * @template Item
 * @param {Element} parent
 * @param {Item[]} items
 * @param {{key: (item: Item) => string, make: (item: Item) => HTMLElement, fill: (node: HTMLElement, item: Item) => void}} how
 */
export function showList(parent, items, { key, make, fill }) {
  const [focused, wanted] = [document.activeElement, new Set(items.map(key))];
  const children = /** @type {HTMLElement[]} */ ([...parent.children]);
  const known = new Map(children.map((child) => [child.dataset.key, child]));
  for (const child of children) if (!wanted.has(child.dataset.key ?? "")) child.remove();
  const held = children.find((child) => child.isConnected && (child.contains(focused) || getSelection()?.containsNode(child, true)));
  /** @type {Element | null} */
  let previous = null;
  for (const item of items) {
    const node = known.get(key(item)) ?? make(item);
    node.dataset.key = key(item);
    fill(node, item);
    // Moving a node would take the focus or the selection from it, so the others move around it.
    if (node !== held && (previous ? previous.nextElementSibling : parent.firstElementChild) !== node) {
      previous ? previous.after(node) : parent.prepend(node);
    }
    previous = node;
  }
}

/** @param {string} id @param {[string, string][]} options value and label @param {string} chosen */
export function showMenu(id, options, chosen) {
  showList(byId(id), options, {
    key: ([value]) => value,
    make: ([value]) => new Option("", value),
    fill: (node, [, label]) => setText(node, label),
  });
  if (byId(id).value !== chosen) byId(id).value = chosen;
}

/** @param {number} part @param {number} whole */
export const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(2)}%`;

/** @param {number} weight @param {string} unit */
export function amount(weight, unit) {
  if (unit === "nanoseconds") return `${(weight / 1e9).toFixed(2)} s`;
  if (unit === "bytes") return `${(weight / 2 ** 20).toFixed(1)} MiB`;
  return weight.toLocaleString("en", { maximumFractionDigits: 2 });
}

/** In the browser's zone, with the date unless it is today. @param {number} time @param {boolean} [isExact] */
export function clock(time, isExact = false) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString("sv")} `;
  const fraction = isExact && time % 1000 ? `.${`${time % 1000}`.padStart(3, "0")}` : "";
  return `${day}${date.toLocaleTimeString("sv")}${fraction}`;
}

export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
