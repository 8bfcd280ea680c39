// The daemon's page: what to ask for in each state, and how up to date the answers are.

import { showBreakdown, showRanges, showSessions } from "./choices.js";
import { Resource, setToken, takeToken } from "./daemon.js";
import { byId, clock, setText, ZONE } from "./dom.js";
import { setUpHeat, showHeat } from "./heat.js";
import { go, lastSeconds, stated, statedSeconds } from "./state.js";
import { setUpTimeline, showTimeline } from "./timeline.js";

/** @import {Heat, Range, Relatives, Sessions, Timeline, View} from "./api.js" */

const REFRESH_MS = 5000;
/** Longer ranges cost the host more, and change less. */
const SHORT_RANGE_SECONDS = 900;
const LONGEST_REFRESH_MS = 300000;
const PATIENCE_MS = 10000;
const PATIENCE_FOR_DAYS_MS = 60000;
const OF_TASKS = ["session", "service", "where", "event"];
const OF_SAMPLES = [...OF_TASKS, "focus", "ignore", "filter", "build"];

/** @param {string[]} keys */
const statedAs = (keys) => Object.fromEntries(keys.map((key) => [key, stated(key)]));

/** @param {Record<string, string | number>} parameters */
const queryOf = (parameters) => `${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== "").map(([key, value]) => [key, `${value}`]))}`;

/** @param {{failure: {message: string} | null}} resource */
const troubleOf = ({ failure }) => (failure ? `Not up to date: ${failure.message}.` : "");

export class Connection {
  /** @param {() => void} onChange */
  constructor(onChange) {
    /** @type {Resource<Sessions>} */
    this.sessions = new Resource("sessions", onChange);
    /** @type {Resource<View>} */
    this.view = new Resource("view", onChange);
    /** @type {Resource<View>} */
    this.base = new Resource("view", onChange);
    /** @type {Resource<Relatives>} */
    this.relatives = new Resource("function", onChange);
    /** @type {Resource<Timeline>} */
    this.timeline = new Resource("timeline", onChange);
    /** @type {Resource<Heat>} */
    this.heat = new Resource("heat", onChange);
    /** Whether the session has a history, as its last view said. */
    this.hasHistory = false;

    const all = [this.sessions, this.view, this.base, this.relatives, this.timeline, this.heat];
    takeToken();
    setUpTimeline();
    setUpHeat();
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      setToken(byId("token").value);
      byId("token").value = "";
      for (const resource of all) resource.ask();
    };
    byId("by").onchange = () => go({ by: byId("by").value, where: "", zoom: "" });
    document.addEventListener("visibilitychange", () => {
      for (const resource of all) resource.refresh();
    });
  }

  /** Whether samples can still come in the range. */
  isLive() {
    return !stated("until") || Number(stated("until")) > (this.view.value?.served?.now ?? 0);
  }

  /** The range that the view is compared with. @returns {Range | null} */
  baseline() {
    const range = this.view.value?.served?.range;
    if (stated("compare") === "range") return { since: Number(stated("base_since")), until: Number(stated("base_until")) };
    return stated("compare") === "before" && range ? { since: 2 * range.since - range.until, until: range.since } : null;
  }

  /** The timeline has the last while, unless the range starts before that. @returns {Record<string, number>} */
  overview() {
    const [since, now] = [Number(stated("since")), this.view.value?.served?.now ?? Date.now()];
    const until = Number(stated("until")) || 0;
    if (!since || since >= now - 1000 * lastSeconds()) return { last: lastSeconds() };
    const margin = Math.max(60000, until - since);
    return until ? { since: since - margin, until: until + margin } : { since };
  }

  ask() {
    const range = { ...statedAs(["since", "until"]), last: lastSeconds() };
    const seconds = stated("since") ? ((Number(stated("until")) || Date.now()) - Number(stated("since"))) / 1000 : lastSeconds();
    const refreshMs = Math.min(LONGEST_REFRESH_MS, REFRESH_MS * Math.max(1, (seconds || 0) / SHORT_RANGE_SECONDS));
    const patienceMs = Math.max(seconds || 0, lastSeconds()) > 3600 ? PATIENCE_FOR_DAYS_MS : PATIENCE_MS;
    /** @param {Record<string, string | number>} subject @param {Record<string, string | number>} [more] @param {boolean} [isLive] */
    const wish = (subject, more = {}, isLive = this.isLive()) => ({ subject: queryOf(subject), query: queryOf({ ...subject, ...more }), refreshMs: isLive ? refreshMs : null, patienceMs });

    const samples = { ...statedAs([...OF_SAMPLES, "by"]), ...range };
    const detail = { detail: stated("inverted") ? "leaves" : stated("search") || stated("compare") ? "all" : "" };
    this.sessions.want({ ...wish({}), refreshMs: REFRESH_MS, patienceMs: PATIENCE_MS });
    this.view.want(wish(samples, detail));
    const served = this.view.value?.served;
    this.hasHistory = served ? served.range !== null : this.hasHistory;

    const baseline = this.baseline();
    const ofBuild = stated("base_build") ? wish({ ...samples, build: stated("base_build") }, detail) : null;
    const ofRange = baseline && { ...wish(samples, { ...detail, ...baseline }, false), subject: queryOf({ ...samples, ...statedAs(["compare", "base_since"]) }) };
    this.base.want(this.hasHistory ? (ofBuild ?? ofRange) : null);
    this.relatives.want(stated("function") ? wish({ ...statedAs([...OF_SAMPLES, "function"]), ...range }) : null);
    const overview = this.overview();
    this.timeline.want(this.hasHistory ? wish({ ...statedAs(OF_TASKS), ...overview }, {}, !overview.until) : null);
    this.heat.want(this.hasHistory && stated("heat") ? wish(statedAs(OF_TASKS), range) : null);
  }

  status() {
    const { value, isLate, failure, updated } = this.view;
    const served = value?.served;
    if (!served) return failure ? "" : isLate ? "Waiting for the daemon…" : "Loading…";
    const range = served.range ? `${clock(served.range.since, true)} to ${clock(Math.min(served.range.until, served.now), true)} ${ZONE}. ` : "";
    if (failure || isLate) return `${range}${isLate ? "Waiting for the daemon. " : ""}These figures are from ${clock(updated)}.`;
    if (!this.isLive()) return `${range}This range is over, and does not change.`;
    return served.is_running ? `${range}Live, updated at ${clock(updated)}.` : `${range}The session has ended.`;
  }

  showTrouble() {
    const failure = this.view.failure ?? this.base.failure;
    const needsToken = failure?.status === 401;
    if (needsToken && byId("login").hidden) requestAnimationFrame(() => byId("token").focus());
    byId("login").hidden = !needsToken;
    setText(byId("login-state"), sessionStorage.getItem("token") ? "The daemon does not know that token." : "");
    const badLength = statedSeconds() === null ? `“${stated("last")}” is no length of time, so this shows 15 minutes; write it like 5m or 2h.` : "";
    const cause = failure && `${this.view.value ? "This view is not up to date" : "There is nothing to show"}: ${failure.message}.`;
    setText(byId("error-text"), cause ?? badLength);
    byId("error").hidden = needsToken || !(cause ?? badLength);
    byId("reset").hidden = !failure || failure.status === 0 || location.hash.length < 2;
    document.body.classList.toggle("stale", Boolean(this.view.failure));
  }

  /** Returns the views to show. */
  show() {
    this.ask();
    const [view, base] = [this.view.value, this.base.value];
    this.showTrouble();
    const isComparing = this.base.wish && !base && !this.base.failure;
    setText(byId("status"), `${this.status()}${isComparing ? " Loading the comparison…" : ""}`);
    showSessions(this.sessions.value ?? [], stated("session") || (view?.served?.session ?? ""));
    if (view?.served) showBreakdown(view.served);
    // The list stays, for the focus in it, while another of its entries is loaded.
    byId("services").classList.toggle("loading", !view);
    byId("filter").hidden = !view?.served?.keeps_samples && !stated("filter");

    for (const id of ["history", "range", "compare", "heated"]) byId(id).hidden = !this.hasHistory;
    showRanges(view?.served, this.timeline.value?.builds ?? []);
    showTimeline(this.timeline.value, this.baseline());
    setText(byId("timeline-state"), troubleOf(this.timeline));
    byId("heat-map").hidden = !stated("heat");
    showHeat(this.heat.value, troubleOf(this.heat));
    return view ? (base ? [view, base] : [view]) : [];
  }

  function() {
    return { value: this.relatives.value, trouble: troubleOf(this.relatives) };
  }
}
