// Draws the page whenever its state or an answer changes.

import { byId, element, setText, showList } from "./dom.js";
import { setUpFlame, zoomToCursor } from "./flame.js";
import { showProfile } from "./profile.js";
import { Connection } from "./served.js";
import { amend, go, stated } from "./state.js";

/** @import {View} from "./api.js" */

const TYPED = ["search", "focus", "ignore", "filter"];
const SWITCHES = ["inverted", "heat"];

/** @type {View | null} */
const saved = JSON.parse(byId("view").textContent ?? "null");
const connection = saved ? null : new Connection(draw);

/** @param {View[]} views */
function showHeading([view, base]) {
  const title = view?.title ?? (stated("service") || stated("session") || "cgperf");
  setText(byId("title"), title);
  document.title = `${title} - cgperf`;
  setText(byId("accounting"), base ? `${view.summary}. Before: ${base.summary}` : (view?.summary ?? ""));
  byId("accounting").classList.toggle("loss", /(^|, )[1-9][\d,]* (lost|throttled)/.test(view?.summary ?? ""));
  const notes = new Set([...(view?.notes ?? []), ...(base?.notes.filter((note) => !view.notes.includes(note)).map((note) => `Before: ${note}`) ?? [])]);
  showList(byId("notes"), [...notes], { key: (note) => note, make: (note) => element("li", [note]), fill: () => {} });
}

function draw() {
  const views = connection?.show() ?? (saved ? [saved] : []);
  showHeading(views);
  showProfile(views, connection?.function() ?? null);
}

/** What the URL last said of each typed field. @type {Record<string, string>} */
const lastStated = {};

/** Only a change of its own part of the URL overwrites what is being typed in a field. */
function showState() {
  for (const key of TYPED.filter((key) => lastStated[key] !== stated(key))) {
    lastStated[key] = stated(key);
    if (byId(key).value !== stated(key)) byId(key).value = stated(key);
  }
  for (const key of SWITCHES) byId(`show-${key}`).checked = stated(key) !== "";
  byId("sort").value = stated("sort") === "total" ? "total" : "";
  draw();
}

document.body.classList.toggle("standalone", saved !== null);
setUpFlame();
byId("search").oninput = () => amend({ search: byId("search").value });
byId("search").onkeydown = (event) => event.key !== "Enter" || zoomToCursor();
for (const key of ["focus", "ignore", "filter", "event", "sort"]) byId(key).onchange = () => go({ [key]: byId(key).value });
for (const key of SWITCHES) byId(`show-${key}`).onchange = () => go({ [key]: byId(`show-${key}`).checked ? "1" : "", zoom: "" });
byId("close").onclick = () => go({ function: "" });
addEventListener("hashchange", ({ oldURL }) => {
  showState();
  const wasOpen = new URLSearchParams(new URL(oldURL).hash.slice(1)).get("function");
  if (stated("function") && stated("function") !== wasOpen) byId("function").scrollIntoView({ block: "nearest" });
});
showState();
