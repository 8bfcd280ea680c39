// Writes the dashboards, into the directory given or else `dashboards`: npm ci && node generate.js

import { writeFileSync } from "node:fs";
import * as dashboard from "@grafana/grafana-foundation-sdk/dashboard";
import * as pyroscope from "@grafana/grafana-foundation-sdk/grafanapyroscope";
import * as prometheus from "@grafana/grafana-foundation-sdk/prometheus";
import * as table from "@grafana/grafana-foundation-sdk/table";
import * as timeseries from "@grafana/grafana-foundation-sdk/timeseries";

/** @typedef {Parameters<dashboard.DashboardBuilder["withPanel"]>[0]} Panel */

const METRICS = { type: "prometheus", uid: "$metrics" };
const PROFILES = { type: "grafana-pyroscope-datasource", uid: "$profiles" };
const CPU_PROFILE = "process_cpu:cpu:nanoseconds:cpu:nanoseconds";
const WAIT_PROFILE = "waits:wait:nanoseconds:wait:nanoseconds";
const NOT_IDLE = 'session="waits", wait_kind!="idle"';
const HOSTS = 'job="cgperf", instance=~"$instance"';
const PROFILED_HOSTS = `host=~"\${host:pipe}"`;
const SERVICE = 'session=~"$session", service_name="$service"';
const NEEDS_PMU = "Empty on hosts without a PMU, or whose `counters` session lacks the events.";
const NEEDS_SESSION = "Empty unless a session with the preset `memory` or `spe` runs.";

/** @param {string} name @param {string} [matchers] */
const series = (name, matchers) => `cgperf_${name}{${[HOSTS, matchers].filter(Boolean).join(", ")}}`;
/** @param {string} by @param {string} name @param {string} [matchers] */
const rate = (by, name, matchers) => `sum by (${by}) (rate(${series(name, matchers)}[$__rate_interval]))`;
/** @param {string} event @param {string} [matchers] */
const events = (event, matchers) =>
  rate("service_name", "service_events_total", [`session="counters", event="${event}"`, matchers].filter(Boolean).join(", "));

/** @param {string} title @param {string} unit @param {Record<string, string>} queries by legend @param {string} [description] */
function chart(title, unit, queries, description = "") {
  const panel = new timeseries.PanelBuilder().title(title).description(description).unit(unit).min(0).datasource(METRICS).span(12).height(8);
  Object.entries(queries).forEach(([legend, expr], index) => {
    panel.withTarget(new prometheus.DataqueryBuilder().refId(`${index}`).expr(expr).legendFormat(legend));
  });
  return panel;
}

/** @param {string} title @param {string} unit @param {string} expr */
function ranking(title, unit, expr) {
  const query = new prometheus.DataqueryBuilder().refId("0").expr(expr).instant().format(prometheus.PromQueryFormat.Table);
  const panel = new table.PanelBuilder().title(title).unit(unit).datasource(METRICS).span(12).height(8).withTarget(query);
  return panel.withTransformation({ id: "organize", options: { excludeByName: { Time: true } } });
}

/** @param {string} selector @param {string} [title] @param {string} [profileType] */
function flames(selector, title = "CPU", profileType = CPU_PROFILE) {
  const query = new pyroscope.DataqueryBuilder().refId("0").queryType("profile").profileTypeId(profileType).labelSelector(selector).groupBy([]).maxNodes(8192);
  return new dashboard.PanelBuilder().type("flamegraph").title(title).datasource(PROFILES).span(24).height(18).withTarget(query);
}

/** @param {string} name @param {string} metric @param {string} label */
const variable = (name, metric, label) =>
  new dashboard.QueryVariableBuilder(name).datasource(METRICS).query(`label_values(${metric}, ${label})`)
    .refresh(dashboard.VariableRefresh.OnTimeRangeChanged).sort(dashboard.VariableSort.AlphabeticalAsc);

/** @param {string} name @param {string} title @param {dashboard.QueryVariableBuilder[]} variables @param {Panel[]} panels */
function write(name, title, variables, panels) {
  const board = new dashboard.DashboardBuilder(`cgperf: ${title}`).uid(`cgperf-${name}`).tags(["cgperf"]).time({ from: "now-1h", to: "now" })
    .link(new dashboard.DashboardLinkBuilder("cgperf").type(dashboard.DashboardLinkType.Dashboards).tags(["cgperf"]).keepTime(true))
    .withVariable(new dashboard.DatasourceVariableBuilder("metrics").type(METRICS.type))
    .withVariable(new dashboard.DatasourceVariableBuilder("profiles").type(PROFILES.type))
    .withVariable(variable("instance", "cgperf_ring_bytes", "instance").multi(true).includeAll(true).allValue(".*"));
  for (const one of variables) board.withVariable(one);
  for (const panel of panels) board.withPanel(panel);
  const directory = process.argv[2] ?? new URL("dashboards", import.meta.url).pathname;
  writeFileSync(`${directory}/${name}.json`, `${JSON.stringify(board.build(), null, 2)}\n`);
}

// One session at a time, or the same CPU time would be counted twice.
const session = () => variable("session", "cgperf_service_cpu_seconds_total", "session").current({ text: "always-on", value: "always-on" });
// Profiles are filed by the host's name, and an instance may be its address.
const host = () => variable("host", series("host_info"), "host").multi(true).includeAll(true)
  .current({ text: "All", value: "$__all" }).hide(dashboard.VariableHide.HideVariable);
const SESSION = 'session=~"$session"';
const ONE = 'service_name="$service"';

write("fleet", "fleet", [host(), session()], [
  chart("CPUs in use, by service", "short", { "{{service_name}}": `topk(15, ${rate("service_name", "service_cpu_seconds_total", SESSION)})` }),
  chart("CPUs in use, by host", "short", { "{{instance}}": `topk(15, ${rate("instance", "service_cpu_seconds_total", SESSION)})` }),
  chart("Instructions per cycle", "short", { "{{service_name}}": `${events("instructions")} / ${events("cycles")}` }, NEEDS_PMU),
  chart("Held back by a quota", "short", { "{{service_name}}": rate("service_name", "service_quota_throttled_seconds_total", SESSION) }, "In CPUs. Empty while no quota has been reached."),
  flames(`{${PROFILED_HOSTS}}`),
]);

const functions = `increase(${series("function_samples_total", SERVICE)}[$__range])`;
write("service", "one service", [host(), session(), variable("service", "cgperf_service_cpu_seconds_total", "service_name")], [
  chart("CPUs in use", "short", { "{{instance}}": rate("instance", "service_cpu_seconds_total", SERVICE) }),
  ranking("Top functions", "percentunit", `sort_desc(sum by (function) (${functions}) / scalar(sum(${functions})))`),
  chart("Instructions per cycle", "short", { IPC: `${events("instructions", ONE)} / ${events("cycles", ONE)}` }, NEEDS_PMU),
  chart("Misses per thousand instructions", "short", {
    cache: `1000 * ${events("cache-misses", ONE)} / ${events("instructions", ONE)}`,
    branch: `1000 * ${events("branch-misses", ONE)} / ${events("instructions", ONE)}`,
  }, NEEDS_PMU),
  chart("Threads waiting, by kind", "short", { "{{wait_kind}}": rate("wait_kind", "service_wait_seconds_total", `${NOT_IDLE}, ${ONE}`) }, "Those that wait to be given work are left out."),
  flames(`{${PROFILED_HOSTS}, ${ONE}}`),
  flames(`{${PROFILED_HOSTS}, ${ONE}}`, "Waiting", WAIT_PROFILE),
]);

/** @param {number} quantile */
const latency = (quantile) => `histogram_quantile(${quantile}, ${rate("session, cgroup, le", "latency_cycles_bucket")})`;
/** @param {string} event */
const spe = (event) => rate("session, cgroup", "spe_records_total", `spe_event="${event}"`);
write("memory", "memory and SPE", [], [
  chart("Latency of sampled operations, in cycles", "short", { "median {{cgroup}}": latency(0.5), "99% {{cgroup}}": latency(0.99) }, NEEDS_SESSION),
  chart("SPE records, by event", "ops", { "{{session}} {{spe_event}}": rate("session, spe_event", "spe_records_total") }, NEEDS_SESSION),
  chart("Miss ratios", "percentunit", {
    "L1 data {{cgroup}}": `${spe("l1d_refill")} / ${spe("l1d_access")}`,
    "last level {{cgroup}}": `${spe("llc_miss")} / ${spe("llc_access")}`,
    "TLB {{cgroup}}": `${spe("tlb_walk")} / ${spe("tlb_access")}`,
  }, NEEDS_SESSION),
  chart("SPE's overflows and collisions", "ops", {
    "overflows {{session}}": rate("session", "aux_truncated_total"),
    "collisions {{session}}": rate("session", "aux_collisions_total"),
  }, "Empty while there have been none."),
]);

write("health", "the profiler's health", [], [
  chart("CPUs that the daemon uses", "short", { "{{instance}}": rate("instance", "process_cpu_seconds_total") }),
  chart("Memory, with rings", "bytes", { "{{instance}}": `${series("process_resident_memory_bytes")} + ${series("ring_bytes")}` }),
  chart("Samples", "ops", { "{{session}}": rate("session", "samples_total") }),
  chart("Losses", "ops", Object.fromEntries(["samples_lost", "source_lost", "pmu_throttled", "stream_dropped", "samples_folded", "history_dropped"]
    .map((name) => [`${name} {{session}}`, rate("session", `${name}_total`)]))),
  chart("Samples that BPF missed", "ops", Object.fromEntries(["samples_skipped", "stacks_uncopied"]
    .map((name) => [`${name} {{session}}`, rate("session", `${name}_total`)])), "Empty while there have been none."),
  chart("Declared sessions that are down", "short", { "{{session}}": `sum by (session) (1 - ${series("declared_session_up")})` }),
  chart("History on disk", "bytes", { "{{instance}}": series("history_bytes") }),
  chart("Push lag", "s", { "{{instance}} {{target}}": series("push_lag_seconds") }),
  chart("Refused requests", "ops", { "{{instance}}": rate("instance", "requests_refused_total") }),
]);
