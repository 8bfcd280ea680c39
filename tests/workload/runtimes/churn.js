// Makes, optimises and frees functions, under a busy collector: churn.js GENERATIONS.
// The thread is named gN while outer_N and inner_N run, which tells a right name from a wrong one.
const fs = require("node:fs");

const SOURCE = `
function inner_N(step) {
  return [step, { step }].map((item) => item).length;
}
return function outer_N(kept) {
  let total = 0;
  for (let step = 0; step < 100000; step++) {
    total += inner_N(step);
    if (step % 50 === 0) kept[step % 5000] = new Array(40).fill(step);
  }
  return total;
};`;

const kept = [];
for (let generation = 0; generation < Number(process.argv[2]); generation++) {
  fs.writeFileSync("/proc/thread-self/comm", `g${generation}`);
  new Function(SOURCE.replaceAll("_N", `_${generation}`))()(kept);
  if (generation % 20 === 0) globalThis.gc();
}
