// One node: each GPU with its slices and shares, and the node's latest jobs and events.
import { badge, csvLink, h, link, span, table, withQuery } from "./dom.js";
import { eventTable, jobTable } from "./lists.js";

export const node = {
  title: ({ name }) => name ?? "",
  controls: () => [],
  sources: ({ name }) => [
    `nodes/${name}`,
    withQuery("jobs", { node: name, limit: 5 }),
    withQuery("events", { node: name, limit: 10 }),
  ],
  draw: ({ name, query }, status, jobs, events) => [
    h("p", { class: "legend" },
      badge(status.stale ? "stale" : status.ready ? "ready" : "not ready"),
      `Driver ${status.driver_version ?? "not loaded"}`,
      status.config ? ` · config ${status.config}` : null,
      csvLink(`nodes/${name}`)),
    notes(status).map((text) => h("p", { class: "notice" }, text)),
    h("div", { class: `gpus ${status.stale ? "old" : ""}` },
      status.devices.filter((device) => !device.parent).map((gpu) => card(gpu, status, query.gpu))),
    h("h2", {}, "Resources"),
    table({
      Resource: ([resource]) => resource,
      Units: ([, count]) => count.units,
      Healthy: ([, count]) => count.healthy,
      Allocated: ([, count]) => count.allocated,
    }, Object.entries(status.resources), "Nothing is advertised."),
    h("h2", {}, h("a", { href: link("jobs", { node: name }) }, "Jobs")), jobTable(jobs.items),
    h("h2", {}, h("a", { href: link("events", { node: name }) }, "Events")), eventTable(events.items),
  ],
};

const notes = (status) => [
  ...(status.stale ? [`Silent for ${span(status.silent_seconds)}. This is its last report.`] : []),
  ...status.problems, ...status.warnings, ...status.missing.map((health) => health.reason),
];

function stateOf(device) {
  const state = device.health?.state ?? "unknown";
  return device.withheld && ["healthy", "degraded"].includes(state) ? "held" : state;
}

function card(gpu, status, chosen) {
  const instances = status.devices.filter((device) => device.parent === gpu.id);
  const isChosen = chosen?.split(":")[0] === gpu.label;
  return h("section", { class: `card ${isChosen ? "chosen" : ""}`, "aria-label": `${gpu.kind} ${gpu.label}` },
    h("h2", {}, `${gpu.kind} ${gpu.label}`, badge(stateOf(gpu))),
    h("p", { class: "quiet" }, [gpu.model, gpu.resource].filter(Boolean).join(" · ")),
    gpu.partitioned ? slices(gpu, instances) : shares(gpu),
    readings(gpu), reason(gpu),
    gpu.health?.network_reason ? h("p", { class: "notice" }, `Network: ${gpu.health.network_reason}`) : null,
    holders(gpu),
    instances.map((instance) => h("div", { class: "instance" },
      h("h3", {}, `${instance.label} · ${instance.profile}`, badge(stateOf(instance))),
      instance.cut ? shares(instance) : null,
      readings(instance), reason(instance, gpu), holders(instance))),
    h("p", { class: "id" }, gpu.id));
}

const piece = (size, kind, text, title = text) =>
  h("span", { class: kind, title, style: { "flex-grow": size } }, text);

// vNPUs have no places, so they are drawn side by side.
function virtuals(instances) {
  const left = 1 - instances.reduce((sum, instance) => sum + instance.fraction, 0);
  return h("div", { class: "bar" },
    instances.map(({ fraction, profile, holders }) =>
      piece(100 * fraction, holders.length ? "taken" : "free", (holders.length ? "● " : "") + profile)),
    left > 0.01 ? piece(100 * left, "gap", "") : null);
}

function slices(gpu, instances) {
  if (instances.some((instance) => !instance.placement)) return virtuals(instances);
  const pieces = [];
  let position = 0;
  for (const first of instances.toSorted((a, b) => a.placement[0] - b.placement[0])) {
    const [start, size] = first.placement;
    if (start < position) continue; // a split compute instance, drawn with its siblings
    if (start > position) pieces.push(piece(start - position, "gap", ""));
    const busy = instances.some((i) => i.placement[0] === start && i.holders.length);
    const name = first.profile.replace(/^\dc\./, "");
    pieces.push(piece(size, busy ? "taken" : "free", (busy ? "● " : "") + (size > 1 ? name : name.split(".")[0]),
      `${name}, ${busy ? "in use" : "free"}`));
    position = start + size;
  }
  if (position < gpu.slices) pieces.push(piece(gpu.slices - position, "gap", position ? "" : "no instance"));
  return h("div", { class: "bar" }, pieces);
}

function shares(device) {
  const units = device.cut?.units ?? 1;
  const free = units - device.holders.reduce((sum, holder) => sum + holder.units, 0);
  const word = device.withheld ? "withheld" : "free";
  return h("div", { class: "bar" },
    device.holders.map((holder) => piece(holder.units, "taken", holder.pod)),
    free > 0 ? piece(free, device.withheld ? "gap" : "free", units > 1 ? `${free} of ${units} ${word}` : word) : null);
}

const unbroken = (text) => text.replaceAll(" ", "\u00a0");

function readings(device) {
  const known = (value, text) => (value == null ? [] : [text]);
  return h("p", {}, [
    ...(device.partitioned ? [] : [`load ${device.utilization_percent == null ? "unknown" : `${device.utilization_percent}%`}`]),
    `${device.memory_used_mib ?? "?"} of ${device.memory_mib} MiB`,
    ...known(device.temperature_celsius, `${device.temperature_celsius} °C`),
    ...known(device.power_watts, `${device.power_watts} W`),
  ].map(unbroken).join(" · "));
}

function reason(device, parent) {
  const words = ({ withheld, health }) => [withheld ?? health?.reason, health?.next_action].filter(Boolean).join("; ");
  const text = words(device);
  return text && !(parent && words(parent) === text) ? h("p", { class: "notice" }, text) : null;
}

function memory({ memory_used_mib: used, units }, cut) {
  if (cut?.unit_mib) return `uses ${used ?? "?"} of ${units * cut.unit_mib} MiB`;
  return used == null ? "" : `uses ${used} MiB`;
}

const holders = (device) => h("ul", {}, device.holders.map((holder) => h("li", {},
  h("a", { href: link("allocations", { q: `${holder.namespace}/${holder.pod}/` }) }, `${holder.namespace}/${holder.pod}`),
  " ", unbroken(memory(holder, device.cut)),
  holder.state === "active" ? null : [" ", badge(holder.state)])));
