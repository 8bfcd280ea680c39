function fibonacci(n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

for (const start = Date.now(); Date.now() - start < 5000; ) {
  JSON.stringify([fibonacci(25)]);
}
