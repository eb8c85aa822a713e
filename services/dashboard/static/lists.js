// Allocations, jobs and events.
import { badge, csvLink, h, link, nodeLink, pager, search, table, time, withQuery } from "./dom.js";

export const allocations = {
  title: () => "Allocations",
  controls: (query) => [search("q", "Pod, namespace, node or resource", query)],
  sources: ({ query }) => [withQuery("allocations", query)],
  draw: (here, { items, next }) => [
    table({
      Pod: (row) => `${row.namespace}/${row.pod}`,
      Container: (row) => row.container,
      Node: (row) => nodeLink(row.node),
      GPU: (row) => nodeLink(row.node, row.label, `GPU ${row.label ?? row.device}`),
      Resource: (row) => `${row.unit_count} × ${row.resource}`,
      State: (row) => [badge(row.stale ? "stale" : row.state), row.withheld && ` ${row.withheld}`],
      "Since (UTC)": (row) => time(row.since),
    }, items, "No allocation matches."),
    pager(here, next), csvLink("allocations", here.query),
  ],
};

// The steps of the long jobs, in their order. Others show only the step that they are at.
const RECUT = ["plan", "hold", "evict", "lease", "change", "read back"];
const STEPS = {
  mig_apply: RECUT,
  mig_disable: RECUT,
  vnpu_apply: RECUT,
  vnpu_disable: RECUT,
  reset: ["hold", "lease", "reset", "restore", "verify"],
  drain: ["withdraw", "evict"],
};

function progress(job) {
  if (job.finished) return job.result;
  const steps = STEPS[job.action] ?? [], at = steps.indexOf(job.step.split(":")[0]);
  return [
    h("progress", { max: steps.length + 1, value: at < 0 ? null : at + 1, "aria-label": "Progress" }),
    ` ${job.step || "queued"}`, job.waiting_for && `: waiting for ${job.waiting_for}`,
  ];
}

function asked({ action, arguments: given }) {
  const shown = Object.entries(given).filter(([, value]) => value || value === 0);
  const text = (value) => (typeof value === "object" ? JSON.stringify(value).replace(/["{}[\]]/g, "").replaceAll(":", "=").replaceAll(",", " ") : value);
  return [action, h("div", { class: "quiet" }, shown.map(([name, value]) => `${name} ${text(value)}`).join("; "))];
}

export const jobTable = (rows) => table({
  Job: (job) => h("a", { href: link("jobs", { node: job.node, q: job.id }) }, job.id),
  Node: (job) => nodeLink(job.node),
  Order: asked,
  State: (job) => badge(job.stale && !job.finished ? "stale" : job.state),
  Progress: progress,
  Author: (job) => job.author,
  "Given (UTC)": (job) => time(job.created),
}, rows, "No jobs.");

export const jobs = {
  title: () => "Jobs",
  controls: (query) => [search("q", "ID, action, author or state", query), search("node", "Node", query)],
  sources: ({ query }) => [withQuery("jobs", query)],
  draw: (here, { items, next }) => [jobTable(items), pager(here, next)],
};

export const eventTable = (rows) => table({
  "Time (UTC)": (event) => time(event.time),
  Node: (event) => nodeLink(event.node),
  Kind: (event) => [event.kind, event.severity === "warning" && [" ", badge("warning")]],
  Message: (event) => event.message,
}, rows, "No events.");

export const events = {
  title: () => "Events",
  controls: (query) => [search("node", "Node", query)],
  sources: ({ query }) => [withQuery("events", query)],
  draw: (here, { items, next }) => [eventTable(items), pager(here, next)],
};
