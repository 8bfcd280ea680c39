// A browser that notes what no page may do, and the line to the test that started it.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const trouble = [];

export const page = await browser.newPage({ timezoneId: process.env.PAGE_ZONE ?? "Asia/Kolkata" });
page.setDefaultTimeout(90_000);
page.on("pageerror", (error) => {
  console.error(error);
  trouble.push(error);
});
page.on("dialog", () => trouble.push("a name ran as script"));
page.on("request", (request) => /^(http:\/\/127.0.0.1:|file:|data:)/.test(request.url()) || trouble.push(request.url()));

export async function ask(request) {
  console.log(request);
  return (await answers.next()).value;
}

export const frame = (name) => page.locator("#frames div").getByText(name, { exact: true }).first();
export const shows = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
export const choose = (list, name) => page.locator(list).getByText(name, { exact: true }).click();
export const rowsOf = (id) => page.$$eval(`#${id} tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));
export const stated = (key) => new URLSearchParams(new URL(page.url()).hash.slice(1)).get(key);

/** From and to parts of its width and height. */
export async function drag(selector, ...ends) {
  await page.locator(selector).scrollIntoViewIfNeeded();
  const { x, y, width, height } = await page.locator(selector).boundingBox();
  for (const [index, [across, down]] of ends.entries()) {
    await page.mouse.move(x + width * across, y + height * down);
    await (index ? page.mouse.up() : page.mouse.down());
  }
}

export async function finish() {
  await browser.close();
  assert.deepEqual(trouble, []);
  process.exit(0);
}
