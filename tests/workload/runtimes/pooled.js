// Node's own pools are idle, and its main thread is held up by a read.
const { readSync, writeSync } = require("node:fs");

function readOrder() {
  writeSync(1, "paused\n");
  return readSync(0, Buffer.alloc(1)) + 1;
}

readOrder();
