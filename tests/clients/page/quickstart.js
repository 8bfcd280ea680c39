// A newcomer's first minutes.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { ask, choose, drag, finish, frame, page, shows, stated } from "./browser.js";

const link = new URL(await ask("link"));
await page.goto(link.href);
await frame("render_page").waitFor();
assert(!page.url().includes("token"));
await shows("#services", "<img src=x onerror=alert(1)>");
await shows("#status", /Live, updated/);
const first = await page.textContent("#accounting");
await page.waitForFunction((text) => document.getElementById("accounting").textContent !== text, first);

await choose("#services", "shop");
await shows("#title", "shop on");
for (const lane of [/CPU, up to [\d.]+ CPUs/, /Waiting, up to/, /Anonymous memory, up to/]) await shows(".lane", lane);
await shows("#axis", /Asia\/(Kolkata|Calcutta)/);
assert.equal(await frame("render_page").getAttribute("data-kind"), "native");
// The root, the services and the threads are no functions.
await page.fill("#search", "demo");
await shows("#matched", /^0\.00% of/);
await page.fill("#search", "SERVE_");
await shows("#matched", /^(9\d|100)\.\d+% of/);
await page.fill("#search", "");
await page.locator("#functions").getByText("checksum", { exact: true }).click();
await shows("#callers", "escape_html");
await shows("#lines", /demo\.c:\d+/);

// A refresh leaves the focus and a selected name alone.
await page.locator("#services button", { hasText: "orders" }).focus();
await page.evaluate(() => getSelection().selectAllChildren(document.getElementById("function-name")));
const earlier = await page.textContent("#accounting");
await page.waitForFunction((text) => document.getElementById("accounting").textContent !== text, earlier);
assert.deepEqual(await page.evaluate(() => [document.activeElement.title, `${getSelection()}`]), ["orders", "checksum"]);

await page.check("#show-heat");
await shows("#heat-state", "a second from top to bottom");

// Each answer has the type that the script is checked against.
const directory = mkdtempSync(`${tmpdir()}/cgperf-page-`);
const routes = { sessions: "Sessions", view: "View", function: "Relatives", timeline: "Timeline", heat: "Heat" };
const lines = [`import type * as api from "${new URL("../../../daemon/profile/page/api.js", import.meta.url).pathname}";`];
for (const [route, type] of Object.entries(routes)) {
  const answer = await fetch(`${link.origin}/api/${route}?service=shop&function=checksum`, { headers: { Authorization: `Bearer ${link.searchParams.get("token")}` } });
  lines.push(`export const of_${route}: api.${type} = ${await answer.text()};`);
}
writeFileSync(`${directory}/answers.ts`, lines.join("\n"));
execFileSync(new URL("../node_modules/.bin/tsc", import.meta.url).pathname, ["--noEmit", "--strict", "--module", "preserve", "answers.ts"], { cwd: directory, stdio: ["ignore", 2, 2] });
rmSync(directory, { recursive: true });

await drag("#heat", [0.985, 0.2], [0.985, 0.6]);
await shows("#status", "This range is over");
assert(Math.abs(stated("until") - stated("since") - 420) <= 20, page.url());

await page.goto(`${link.origin}/#session=waits&service=orders`);
await shows("#functions tr:first-child", "update_stock");
await page.selectOption("#by", "wait_kind");
await choose("#services", "lock");
await shows("#title", "orders, wait_kind=lock on");

await page.setViewportSize({ width: 360, height: 700 });
assert((await page.locator("#flame").boundingBox()).width > 320);
assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
await finish();
