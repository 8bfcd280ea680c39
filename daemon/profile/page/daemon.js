// Asks the daemon, again and again for as long as an answer can change.

const RETRY_MS = 2000;
/** For a request that was refused, which asking again seldom mends. */
const SLOW_RETRY_MS = 10000;
const LATE_MS = 1500;
/** The host answers for at most this part of the time. */
const BUSY_SHARE = 0.1;

/** Takes a token out of the address bar. It lasts as long as the tab. */
export function takeToken() {
  const token = new URLSearchParams(location.search).get("token");
  if (token === null) return;
  setToken(token);
  history.replaceState(null, "", location.pathname + location.hash);
}

/** @param {string} token */
export function setToken(token) {
  sessionStorage.setItem("token", token.replace(/[^ -~]/g, "").trim());
}

/** @typedef {{subject: string, query: string, refreshMs: number | null, patienceMs: number}} Wish */

/**
 * The latest answer of one route.
 * @template Value
 */
export class Resource {
  /** Never that of another subject. @type {Value | null} */
  value = null;
  /** @type {{status: number, message: string} | null} */
  failure = null;
  isLate = false;
  updated = 0;
  /** @type {Wish | null} */
  wish = null;
  controller = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  timer;

  /** @param {string} route @param {() => void} onChange */
  constructor(route, onChange) {
    this.route = route;
    this.onChange = onChange;
  }

  /** What it has stays while a new answer is on its way, if that is of the same subject. @param {Wish | null} wish */
  want(wish) {
    const earlier = this.wish;
    this.wish = wish;
    if (wish?.subject !== earlier?.subject) [this.value, this.failure] = [null, null];
    if (wish?.query !== earlier?.query || wish?.subject !== earlier?.subject) this.ask();
  }

  /** @param {Wish} wish @param {AbortSignal} signal */
  async fetch({ query, patienceMs }, signal) {
    const token = sessionStorage.getItem("token");
    const url = new URL(`api/${this.route}?${query}`, location.origin + location.pathname);
    try {
      const answer = await fetch(url, {
        headers: token ? { Authorization: `Bearer ${token}` } : {},
        signal: AbortSignal.any([signal, AbortSignal.timeout(patienceMs)]),
      });
      if (answer.ok) return { value: /** @type {Value} */ (await answer.json()) };
      return { failure: { status: answer.status, message: (await answer.text()).trim() } };
    } catch (error) {
      const isTimeout = error instanceof DOMException && error.name === "TimeoutError";
      return { failure: { status: 0, message: isTimeout ? "the daemon does not answer" : "the daemon cannot be reached" } };
    }
  }

  async ask() {
    clearTimeout(this.timer);
    this.controller.abort();
    this.controller = new AbortController();
    this.isLate = false;
    if (!this.wish) return;
    const [{ signal }, began] = [this.controller, performance.now()];
    this.timer = setTimeout(() => {
      this.isLate = true;
      this.onChange();
    }, LATE_MS);
    const { value, failure } = await this.fetch(this.wish, signal);
    if (signal.aborted) return;
    clearTimeout(this.timer);
    [this.failure, this.isLate] = [failure ?? null, false];
    if (value) [this.value, this.updated] = [value, Date.now()];
    // That may change the wish, which is then asked for anew.
    this.onChange();
    if (!signal.aborted) this.askLater((performance.now() - began) / BUSY_SHARE);
  }

  /** @param {number} leastMs */
  askLater(leastMs) {
    const refreshMs = this.wish?.refreshMs;
    if (this.failure) {
      const isRefused = [400, 401, 403].includes(this.failure.status);
      this.timer = setTimeout(() => this.refresh(), isRefused ? SLOW_RETRY_MS : RETRY_MS);
    } else if (refreshMs) {
      this.timer = setTimeout(() => this.refresh(), Math.max(refreshMs, leastMs));
    }
  }

  /** A hidden tab costs the host nothing. */
  refresh() {
    if (!document.hidden && (this.failure || this.wish?.refreshMs)) this.ask();
  }
}
