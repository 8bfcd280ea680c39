// Makes each call that Grafana makes, and prints what came back: grafana.js URL TOKEN DIRECTORY
import { readFileSync } from "node:fs";
import { createFileRegistry, fromBinary } from "@bufbuild/protobuf";
import { FileDescriptorSetSchema } from "@bufbuild/protobuf/wkt";
import { Code, createClient } from "@connectrpc/connect";
import { compressionGzip, createConnectTransport } from "@connectrpc/connect-node";
import { build } from "esbuild";
import { chromium } from "playwright-core";

const [baseUrl, token, directory] = process.argv.slice(2);
const service = createFileRegistry(fromBinary(FileDescriptorSetSchema, readFileSync(`${directory}/schema.binpb`))).getService("querier.v1.QuerierService");
const headers = { authorization: `Bearer ${token}` };
const range = { start: BigInt(Date.now() - 600_000), end: BigInt(Date.now() + 60_000) };
const type = "always_on:page_faults:count:page_faults:count";
const query = (name) => ({ profileTypeID: type, labelSelector: `{service_name="${name}",}`, ...range });
const nodes = (level, width) => Array.from({ length: level.values.length / width }, (_, at) => level.values.slice(at * width, (at + 1) * width).map(Number));
const named = (graph, name, width) => graph.levels.flatMap((level) => nodes(level, width)).find((node) => graph.names[node.at(-1)] === name);
const sum = (profile) => profile.sample.reduce((total, sample) => total + Number(sample.value[0]), 0);
const failure = (call) => call.then(() => "none", (error) => Code[error.code]);

const answers = {};
let graph;
for (const encoding of ["proto", "json"]) {
  const transport = createConnectTransport({ baseUrl, httpVersion: "1.1", useBinaryFormat: encoding === "proto", sendCompression: compressionGzip, compressMinBytes: 80 });
  const client = createClient(service, transport);
  const call = (method, request) => client[method](request, { headers });
  const [largest, ...others] = (await call("selectSeries", { ...query(""), labelSelector: "{}", groupBy: ["service_name"], step: 15, limit: 1n })).series;
  graph = (await call("selectMergeStacktraces", { ...query("web"), maxNodes: 8192n })).flamegraph;
  const changed = named((await call("diff", { left: query("web"), right: query("db") })).flamegraph, "touch", 7);
  const [host] = (await call("labelValues", { name: "host" })).names;
  const ofHost = `{host=~"other|${host}", __service_name__="web"}`;
  const [onHost] = (await call("selectSeries", { ...query(""), labelSelector: ofHost, groupBy: ["host"], step: 15 })).series;
  const stats = await call("getProfileStats", {});
  answers[encoding] = {
    types: (await call("profileTypes", { start: 1000n, end: 4000n })).profileTypes.map((it) => it.ID),
    labelNames: (await call("labelNames", {})).names,
    labelValues: (await call("labelValues", { name: "service_name", matchers: [`{__profile_type__="${type}"}`], ...range })).names,
    series: (await call("series", { labelNames: ["service_name", "__profile_type__"], ...range })).labelsSet.length,
    largest: [largest.labels[0].value, Math.round(largest.points.reduce((total, point) => total + point.value, 0)), ...others],
    touch: named(graph, "touch", 4)[2],
    diff: [changed[2], changed[5]],
    pprof: [sum(await call("selectMergeProfile", query("web"))), sum((await call("selectMergeStacktraces", { ...query("web"), format: 4 })).pprof.profile)],
    errors: [await failure(client.profileTypes({})), await failure(call("selectSeries", { ...query("web"), labelSelector: "{a", step: 15 }))],
    empty: [
      await call("selectMergeStacktraces", query("none")),
      await call("selectMergeStacktraces", { ...query("web"), spanSelector: ["9a517183f26a089d"] }),
      await call("selectMergeStacktraces", { ...query("web"), labelSelector: '{host="elsewhere"}' }),
      await call("selectMergeSpanProfile", {}),
    ].map(({ flamegraph }) => [flamegraph.names, flamegraph.levels.map((level) => level.values.map(Number))]),
    hosts: [host, onHost.labels.map((it) => `${it.name}=${it.value}`), Math.round(onHost.points.reduce((total, point) => total + point.value, 0))],
    hasData: stats.dataIngested && stats.oldestProfileTime > range.start && stats.newestProfileTime >= stats.oldestProfileTime,
  };
}

const get = async (path, parameters) => (await fetch(`${baseUrl}/pyroscope/${path}?${new URLSearchParams(parameters)}`, { headers })).json();
const web = `${type}{service_name="web"}`;
const rendered = await get("render", { query: web, from: "now-1h" });
answers.render = [rendered.flamebearer.numTicks, rendered.metadata.units, (await get("render-diff", { leftQuery: web, rightQuery: web })).metadata.format];
answers.timeline = rendered.timeline.samples.reduce((total, value) => total + value);
const settings = await fetch(`${baseUrl}/settings.v1.SettingsService/Get`, { method: "POST", body: "{}", headers: { ...headers, "content-type": "application/json" } });
answers.settings = [settings.status, await settings.json()];

// Grafana's backend finds each node's parent by containment, and hands its component the tree depth first.
const levels = graph.levels.map((level) => {
  let end = 0;
  return nodes(level, 4).map(([gap, value, self, name]) => {
    end += gap + value;
    return { start: end - value, end, value, self, label: graph.names[name] };
  });
});
const walk = (node, level) => [{ ...node, level }, ...(levels[level + 1] ?? []).filter((it) => it.start >= node.start && it.end <= node.end).flatMap((it) => walk(it, level + 1))];
const rows = walk(levels[0][0], 0);
if (rows.length !== levels.flat().length) throw new Error("some node has no parent");
const fields = ["level", "value", "self", "label"].map((name) => ({ name, values: rows.map((row) => row[name]), config: { unit: "short" } }));
const contents = `
  import { createDataFrame, createTheme } from "@grafana/data";
  import { FlameGraph } from "@grafana/flamegraph";
  import { createElement } from "react";
  import { createRoot } from "react-dom/client";
  const [data, theme] = [createDataFrame({ fields: ${JSON.stringify(fields)} }), createTheme()];
  createRoot(document.body.appendChild(document.createElement("div"))).render(createElement(FlameGraph, { data, getTheme: () => theme }));`;
const outfile = `${directory}/bundle.js`;
await build({ stdin: { contents, resolveDir: import.meta.dirname }, bundle: true, alias: { react: "react", "react-dom": "react-dom" }, absWorkingDir: import.meta.dirname, outfile, loader: { ".css": "empty" }, define: { global: "window" }, banner: { js: "var process = { env: {} };" }, logLevel: "error" });
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage({ viewport: { width: 1600, height: 900 } });
page.on("pageerror", (error) => console.error(error));
await page.goto(`${baseUrl}/healthz`);
await page.addScriptTag({ path: outfile });
await page.waitForFunction(() => {
  const canvas = document.querySelector("canvas");
  return canvas?.width && canvas.getContext("2d").getImageData(0, 0, canvas.width, 40).data.some(Boolean);
});
await page.getByText("touch", { exact: true }).waitFor();
answers.drawn = await page.innerText("body");
await browser.close();
console.log(JSON.stringify(answers));
