// The page while its daemon hangs, restarts and forgets, and with links that have gone stale.
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { ask, choose, drag, finish, frame, page, rowsOf, shows, stated } from "./browser.js";

// The daemon has another port after a restart, and the page must not.
let daemon = new URL(await ask("old"));
let isReachable = true;
const sockets = new Set();
const relay = createServer((socket) => {
  const upstream = connect(daemon.port, "127.0.0.1");
  for (const [from, to] of [[socket, upstream], [upstream, socket]]) from.on("error", () => to.destroy()).pipe(to);
  isReachable ? sockets.add(socket) : socket.destroy();
});
await once(relay.listen(0, "127.0.0.1"), "listening");
const home = `http://127.0.0.1:${relay.address().port}/`;
const requests = [];
page.on("request", (request) => requests.push(request.url()));

// A wrong token is asked for again, on the page.
assert.equal((await fetch(`${home}api/view`)).headers.get("www-authenticate"), "Bearer");
await page.goto(`${home}?token=wrong#service=shop`);
await shows("#login", "does not know that token");
await page.fill("#token", ` ${daemon.searchParams.get("token")} `);
await page.keyboard.press("Enter");
await frame("save").waitFor();
assert.equal(page.url(), `${home}#service=shop`);

// From a long range back to a short one, it is live at once.
await page.selectOption("#range", "604800s");
await frame("save").waitFor();
await page.selectOption("#range", "300s");
await shows("#functions tr:first-child", "450");
const between = Date.now() + 50;
await page.waitForTimeout(100);
await ask("new");
await ask("other");
await shows("#functions tr:first-child", "1,900");

await page.locator(".build").waitFor();
await page.selectOption("#compare", { index: 3 });
await page.fill("#search", "load");
await page.selectOption("#sort", "total");
await shows("#heading", "Change");
const shares = async () => (await rowsOf("functions")).find((row) => row.at(-1) === "load").map(Number.parseFloat);
const [before, after] = await shares();
assert(before > 15 && before < 23 && after > 68 && after < 76, `${before} ${after}`);

await page.goto(`${home}#service=shop&since=${between - 60_000}&until=${between}&sort=total&search=load`);
await shows("#status", "This range is over");
assert.equal(await page.inputValue("#range"), "fixed");
await page.selectOption("#compare", "range");
await page.evaluate((since) => location.assign(location.hash.replace(/&since=\d+&until=\d+/, `&since=${since}`)), between);
await shows("#status", "Live");
await shows("#heading", "A second");
assert((await shares())[2] > 40);

// A drag past the present ends at it.
await page.goto(`${home}#service=shop&last=5m`);
await page.locator(".lane .gap").first().waitFor();
assert.equal(await page.inputValue("#range"), "300s");
await drag("#timeline", [0.1, 0.5], [1.1, 0.5]);
await shows("#status", "This range is over");
assert(stated("until") <= Date.now());

// With a range selected it outlasts a restart, and meanwhile shows no other service's profile.
await frame("save").waitFor();
isReachable = false;
for (const socket of sockets) socket.destroy();
await choose("#services", "other");
await shows("#error", "cannot be reached");
assert(!(await frame("save").isVisible()));
daemon = new URL(await ask("restart"));
isReachable = true;
await frame("touch").waitFor();
await page.locator("#error").waitFor({ state: "hidden" });

await page.selectOption("#range", "300s");
await shows("#status", "Live");
await ask("hang");
await shows("#status", "Waiting for the daemon. These figures are from");
await shows("#error", "does not answer");
await ask("resume");
await shows("#status", "Live");

await page.goto(`${home}#session=gone`);
await shows("#error", "no session `gone`");
await choose("#sessions", "counters");
await shows("#accounting", "Counts without samples");
await page.locator("#frames div").first().waitFor();
assert(!(await page.isVisible("#error")));

// What is no length is said to be so, and is not asked for over and over.
await page.goto(`${home}#last=soon`);
await shows("#error", "no length of time");
await frame("touch").waitFor();
const [asked, began] = [requests.length, Date.now()];
await page.waitForTimeout(1000);
assert(requests.length - asked <= 3 * (2 + (Date.now() - began) / 2000));
await finish();
