// A service that handles a request now and then.
const { format } = require("node:util");

function handleRequest() {
  const prices = Array.from({ length: 1000 }, (_, item) => ({ name: `${Math.random()}`, price: item / 3 }));
  const page = JSON.parse(JSON.stringify(prices)).sort((a, b) => (a.name < b.name ? -1 : 1));
  return page.map(({ name, price }) => format("%s:%d", name, price)).join().match(/\d+/g).length;
}

function work() {
  if (handleRequest()) setTimeout(work, 1000 * Math.random());
}

work();
process.stdin.on("end", () => process.exit()).resume();
