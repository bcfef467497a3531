// The node health table and the table of rejected updates.
import { h, renderBadge, renderCard, renderLegend, renderMuted, renderTable } from "./dom.js";

const STATE_BADGES = {
  new: ["New"],
  healthy: ["Healthy", "green"],
  rejected: ["Rejected", "red"],
  suspect: ["Rejected repeatedly", "red"],
  silent: ["Silent", "amber"],
  left: ["Left"],
};
const STATUS_COLOURS = { Accepted: "#b9d3f0", Rejected: "#cf3f2e", Missing: "#f0b232", Submitted: "#cfd5de" };
const MAX_HORIZONTAL_LAYER_LABELS = 8;

const formatRoundRange = (rounds) => (rounds.length ? `Rounds ${rounds[0].round} to ${rounds.at(-1).round}` : "");

function renderRoundStatus(round, clientIndex) {
  const rejection = round.rejected.find((entry) => entry.seat === clientIndex);
  const status = rejection
    ? "Rejected"
    : ["Accepted", "Missing", "Submitted"].find((name) => round[name.toLowerCase()].includes(clientIndex));
  return h("i", {
    "--colour": STATUS_COLOURS[status] ?? "transparent",
    title: `Round ${round.round}: ${rejection?.reason ?? status ?? "Not selected"}`,
  });
}

function renderFlagCount(node, layerName, layerIndex) {
  const count = node.flags[layerIndex] ?? 0;
  const fraction = count / (node.accepted + node.rejected || 1);
  const title = `${layerName}: flagged in ${count} rounds`;
  return h("i", { "--fraction": fraction, class: fraction > 0.55 && "dark", title }, count || "");
}

export function renderNodes(user, nodes, rounds, layerNames, pager) {
  const layersClass = `layers ${layerNames.length > MAX_HORIZONTAL_LAYER_LABELS ? "many-layers" : ""}`;
  const renderRow = (node) => [
    h("span", { class: "nowrap" }, h("b", null, node.name),
      renderMuted(` ${node.organisation}${node.organisation === user.organisation ? " (us)" : ""}`)),
    h("span", { title: node.note }, renderBadge(...STATE_BADGES[node.state])),
    h("span", { class: "timeline" }, rounds.map((round) => renderRoundStatus(round, node.seat))),
    h("span", { class: layersClass }, layerNames.map((name, index) => renderFlagCount(node, name, index))),
  ];
  const layerLabels = h("span", { class: layersClass }, layerNames.map((name) => h("span", { title: name }, name)));
  const layersHeader = layerNames.length ? ["Rounds in which a layer was flagged", layerLabels] : "";
  return renderCard("Nodes", [renderLegend(Object.entries(STATUS_COLOURS).slice(0, 3)), pager],
    h("div", { class: "compact" },
      renderTable(["Node", "Health", formatRoundRange(rounds), layersHeader], nodes.map(renderRow), "No node is registered.")));
}

function renderRejectionStage(round, { seat: clientIndex, by: stage }) {
  const refusers = round.one_sided_exclusions[clientIndex];
  if (!refusers) return stage === "permit" ? "Ballots" : "Defence";
  return h("span", { title: "Fewer than a quorum refused it, but the other ballots were too few to permit it." },
    renderBadge("One-sided", "amber"), ` ${refusers.join(", ")}`);
}

export function renderRejections(nodes, rounds, pager) {
  const renderNodeName = (clientIndex) => {
    const node = nodes.find((candidate) => candidate.seat === clientIndex);
    return node ? [h("b", null, node.name), renderMuted(` ${node.organisation}`)] : `Client ${clientIndex}`;
  };
  const rows = rounds.toReversed().flatMap((round) => round.rejected.map((rejection) => [
    round.round,
    h("span", { class: "nowrap" }, renderNodeName(rejection.seat)),
    renderRejectionStage(round, rejection),
    h("span", { class: "free-text" }, rejection.reason),
    h("span", { class: "chips" }, rejection.layers.map((name) => h("code", null, name))),
  ]));
  const isReportMissing = rounds.some((round) => !round.verdicts_read);
  return renderCard("Who was rejected, and why", [renderMuted(formatRoundRange(rounds)), pager],
    isReportMissing && h("p", { class: "note" },
      "Our store has not returned some of these rounds' aggregation reports, so the defence's rejections in them are not shown."),
    h("div", { class: "limited-height" },
      renderTable(["Round", "Node", "By", "Why", "Flagged layers"], rows, !isReportMissing && "No update was rejected in these rounds.")));
}
