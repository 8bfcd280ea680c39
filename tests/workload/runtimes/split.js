// Three quarters of the work are in heavy, and one in light: split.js compute|faults ROUNDS.
const fs = require("node:fs");

const STEPS = 200_000;
const PAGES = 100;
const PAGE_BYTES = 4096;

/** @param {number} total @param {number} step */
function mix(total, step) {
  return (Math.imul(total, 31) + step) % 1_000_003;
}

/** @param {Uint8Array | undefined} memory @param {number} start */
function heavy(memory, start) {
  let total = 0;
  for (let step = 0; step < 3 * (memory ? PAGES : STEPS); step++) {
    total = mix(total, step);
    if (memory) memory[(start + step) * PAGE_BYTES] = 1;
  }
  return total;
}

/** @param {Uint8Array | undefined} memory @param {number} start */
function light(memory, start) {
  let total = 0;
  for (let step = 0; step < (memory ? PAGES : STEPS); step++) {
    total = mix(total, step);
    if (memory) memory[(start + step) * PAGE_BYTES] = 1;
  }
  return total;
}

function cpuTime() {
  const { user, system } = process.cpuUsage();
  return user + system;
}

/** @param {boolean} hasFaults @param {number} rounds */
function work(hasFaults, rounds) {
  const memory = hasFaults ? new Uint8Array(4 * PAGES * PAGE_BYTES * rounds) : undefined;
  let total = 0;
  // A compiler can make one of them faster. So in time, the one that is behind runs next.
  let lead = 0;
  for (let turn = 0; turn < 2 * rounds; turn++) {
    const isHeavy = hasFaults ? turn % 2 === 0 : lead <= 0;
    const start = 4 * PAGES * Math.floor(turn / 2);
    const before = cpuTime();
    total += isHeavy ? heavy(memory, start) : light(memory, start + 3 * PAGES);
    lead += (cpuTime() - before) * (isHeavy ? 1 : -3);
  }
  return total;
}

function pause() {
  fs.writeSync(1, "paused\n");
  fs.readSync(0, Buffer.alloc(1));
}

function main() {
  // Both functions are compiled by the first pause.
  work(false, 100);
  pause();
  process.exitCode = work(process.argv[2] === "faults", Number(process.argv[3])) < 0 ? 1 : 0;
  pause();
}

main();
