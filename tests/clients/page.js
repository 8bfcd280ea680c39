// Uses the page as a person would: page.js LINK HTML_FILE
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [link, file] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage();
const trouble = [];
page.on("pageerror", (error) => trouble.push(error));
page.on("dialog", () => trouble.push("a name ran as script"));
page.on("request", (request) => /^(http:\/\/127.0.0.1:|file:|data:)/.test(request.url()) || trouble.push(request.url()));
const frame = (name) => page.locator("#flame div").getByText(name, { exact: true });
const samples = async () => Number.parseInt((await page.textContent("#accounting")).replace(",", ""), 10);

assert.equal((await fetch(link.replace(/\?.*/, "api/view"))).status, 401);
await page.goto(link);
await frame("only_computes").waitFor();
await page.locator("#services").getByText("<img src=x onerror=alert(1)>").waitFor();
const first = await samples();
while ((await samples()) === first) await page.waitForTimeout(200);
assert((await samples()) > first);

await page.locator("#services").getByText("web", { exact: true }).click();
await page.locator("#title", { hasText: "web on" }).waitFor();
await frame("only_computes").click();
// The root, the services and the threads are no functions.
for (const label of ["total", "workload"]) {
  await page.fill("#search", label);
  await page.locator("#matched", { hasText: /^0(\.0+)?% of/ }).waitFor();
}
await page.fill("#search", "COMPUTES");
await page.locator("#matched", { hasText: /^(9\d|100)(\.\d+)?% of/ }).waitFor();
await page.locator("#flame .match").waitFor();
const box = await page.locator("#timeline").boundingBox();
await page.mouse.move(box.x + box.width * 0.8, box.y + 9);
await page.mouse.down();
await page.mouse.move(box.x + box.width - 1, box.y + 9);
await page.mouse.up();
await page.waitForURL(/since=\d+&until=\d+/);

await page.reload();
await page.locator("#flame .match").waitFor();
assert.match(page.url(), /service=web&zoom=.*only_computes&search=COMPUTES/);
assert.match(await page.textContent("#functions"), /only_computes/);

await page.goto(`file://${file}`);
await frame("only_computes").waitFor();
assert.match(await page.textContent("#accounting"), /samples, 0 lost/);
await browser.close();
assert.deepEqual(trouble, []);
