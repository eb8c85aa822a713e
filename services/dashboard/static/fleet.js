// The heat map: a card for each node, a tile for each GPU.
import { badge, choice, figure, h, link, nodeLink, pager, search, sign, span, withQuery } from "./dom.js";

const SHADES = { "": "Allocated", load: "Load" };

export const fleet = {
  title: () => "Fleet",
  controls: (query) => [
    search("q", "Node or model", query),
    choice("shade", "Tiles show", SHADES, query),
    h("label", { class: "tick" },
      h("input", { type: "checkbox", name: "trouble", value: "1", checked: Boolean(query.trouble) }),
      "Only nodes in trouble"),
  ],
  sources: ({ query }) => [withQuery("fleet", query)],
  draw: (here, { items, next, totals }) => [
    h("div", { class: "figures" },
      figure(totals.nodes, totals.stale_nodes ? `nodes, ${totals.stale_nodes} stale` : "nodes"),
      figure(totals.gpus, "GPUs reporting"),
      figure(totals.allocated_gpus.toFixed(1), "allocated"),
      figure(totals.load_percent == null ? "?" : `${totals.load_percent}%`, "mean load"),
      figure(totals.states.unhealthy ?? 0, "unhealthy"),
      figure(totals.states.held ?? 0, "held")),
    items.length
      ? h("div", { class: "cards" }, items.map((node) => card(node, here.query.shade)))
      : h("p", { class: "quiet" }, totals.nodes ? "No node matches." : "No node has reported yet."),
    h("p", { class: "legend" },
      `Each tile is a GPU; its number is the percent ${here.query.shade ? "load" : "allocated"}.`,
      ["degraded", "held", "unhealthy", "unknown"].map(badge)),
    pager(here, next),
  ],
};

const card = (node, shade) => h("section", { class: `card ${node.stale ? "stale" : ""}` },
  h("h2", {}, nodeLink(node.node), node.ready ? null : badge(node.stale ? "stale" : "not ready")),
  h("p", { class: "quiet" }, node.models.join(", ")),
  h("div", { class: "tiles" }, node.gpus.map((gpu) => tile(node, gpu, shade))),
  h("p", { class: "note" }, node.stale ? `Silent for ${span(node.silent_seconds)}` : node.note));

function tile(node, gpu, shade) {
  const percent = shade ? gpu.load_percent : gpu.allocated_percent;
  const load = gpu.load_percent == null ? "unknown" : `${gpu.load_percent}%`;
  const words = `GPU ${gpu.index}: ${gpu.state}, ${gpu.allocated_percent}% allocated, load ${load}`;
  return h("a", {
    class: `tile ${gpu.state} heat${Math.ceil((percent ?? 0) / 34)}`,
    href: link(`nodes/${encodeURIComponent(node.node)}`, { gpu: String(gpu.index) }),
    tabindex: -1, // the node's name is the stop for the keyboard, or a page would have thousands
    title: words,
    "aria-label": words,
  }, gpu.state === "healthy" ? String(percent ?? "–") : sign(gpu.state));
}
