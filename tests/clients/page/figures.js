// The daemon's page and a saved one, beside perfctl, on a large profile.
import assert from "node:assert/strict";
import { ask, finish, frame, page, rowsOf, shows, stated } from "./browser.js";

const report = async (options) => JSON.parse(await ask(`report s ${options}`)).rows;
const all = await report("--children");
const whole = (event) => all.reduce((sum, row) => sum + row.values[event], 0);
const share = (weight, event) => `${((100 * weight) / whole(event)).toFixed(2)}%`;
const figures = ({ values }, event) => [share(values[event], event), values[event].toLocaleString("en")];

for (const address of [await ask("link"), await ask("file")]) {
  await page.goto(address);
  await frame("north").waitFor();
  if (address.startsWith("file:")) {
    assert(await page.evaluate(() => JSON.parse(document.getElementById("view").textContent).tree.parents.length > 100_000));
  }
  assert((await page.locator("#frames div").count()) < 5000);

  for (const event of ["minor-faults", "page-faults"]) {
    await page.selectOption("#event", event);
    await page.fill("#search", "east");
    const east = all.find((row) => row.function === "east");
    await shows("#matched", `${share(east.total.values[event], event)} of ${event} matches`);
    await page.fill("#search", "");
    await shows("#functions", "fault");
    const rows = await rowsOf("functions");
    assert(rows.length > 10);
    for (const [name, ...cells] of rows.map((cells) => [cells.at(-1), ...cells.slice(0, -1)])) {
      const row = all.find((it) => it.function === name);
      assert.deepEqual(cells, [...figures(row, event), share(row.total.values[event], event)], name);
    }
  }

  for (const name of ["east", "fault"]) {
    await page.evaluate((name) => location.assign(`#function=${name}`), name);
    await shows("#function-name", name);
    await shows("#callers", name === "east" ? "north" : "parse");
    for (const part of ["callers", "callees"]) {
      const expected = (await report(`--${part} ${name}`)).map((row) => [...figures(row, "page-faults"), row.function]);
      assert.deepEqual((await rowsOf(part)).sort(), expected.sort(), `${part} of ${name}`);
    }
  }
  const [line] = await report("--by line");
  assert.deepEqual((await rowsOf("lines"))[0], [...figures(line, "page-faults"), line.line]);

  await page.check("#show-inverted");
  await page.waitForFunction(() => [...document.querySelectorAll("#frames div")].some((it) => it.textContent === "fault" && it.style.top === "20px"));
  const fault = all.find((row) => row.function === "fault");
  assert((await frame("fault").getAttribute("title")).includes(share(fault.values["page-faults"], "page-faults")));
  await page.uncheck("#show-inverted");
  await frame("main").waitFor();

  // The keyboard reaches a frame, zooms to it, and leaves.
  await page.focus("#flame");
  for (let step = 0; step < 30 && (await page.textContent("#chosen-name")) !== "north"; step++) await page.keyboard.press("ArrowDown");
  for (const key of ["ArrowDown", "ArrowRight", "ArrowLeft", "Enter"]) await page.keyboard.press(key);
  await page.waitForURL(/zoom=.*north%0A(east|north|south)/);
  await page.keyboard.press("Escape");
  await page.waitForURL((url) => !url.hash.includes("zoom"));
  await page.keyboard.press("Tab");
  assert.notEqual(await page.evaluate(() => document.activeElement.id), "flame");

  // A search goes to its match, however deep and narrow.
  await page.setViewportSize({ width: 1280, height: 300 });
  await page.fill("#search", "third");
  await shows("#chosen-name", "third");
  await page.waitForFunction(() => document.getElementById("flame").scrollTop > 100 && document.querySelector("#cursor.match"));
  await page.setViewportSize({ width: 1280, height: 720 });

  await page.selectOption("#event", "samples");
  await shows("#matched", "of samples");
  await page.goBack();
  await shows("#matched", "of page-faults");
  assert.deepEqual([await page.inputValue("#event"), stated("event")], ["page-faults", null]);
}

await page.goto(await ask("link"));
await page.fill("#focus", "^(load|save)$");
await page.fill("#ignore", "^load$");
await page.keyboard.press("Enter");
await shows("#accounting", new RegExp(`^${(await report("--focus ^save$")).reduce((sum, row) => sum + row.samples, 0)} samples`));

// What is typed in one field outlasts the change that leaving another makes.
await page.evaluate(async () => {
  const changed = new Promise((done) => addEventListener("hashchange", done, { once: true }));
  location.hash = "#focus=save";
  document.getElementById("filter").value = "cpu ==";
  await changed;
});
assert.equal(await page.inputValue("#filter"), "cpu ==");
await finish();
