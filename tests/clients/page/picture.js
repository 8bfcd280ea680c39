// Takes the README's picture: PAGE_ZONE=UTC node picture.js LINK FILE, with the link of a quickstart that has run for five minutes.
import { choose, finish, frame, page, shows } from "./browser.js";

const [link, path] = process.argv.slice(2);
await page.setViewportSize({ width: 1400, height: 1000 });
await page.goto(link);
await page.selectOption("#range", "300s");
await choose("#services", "shop");
await shows("#title", "shop on");
await page.check("#show-heat");
await shows("#heat-state", "a second from top to bottom");
await frame("render_page").waitFor();
await page.screenshot({ path });
await finish();
