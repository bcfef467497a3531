// The page of one job.
import { downloadFile, getJson } from "./api.js";
import { formatAlpha, renderOrganisations, renderRequirements, renderVoteButtons } from "./approval.js";
import { renderAudit } from "./audit.js";
import { getMetricStyle, renderChart, renderMetricTiles } from "./chart.js";
import { renderFreeText } from "./description.js";
import {
  createComponent, h, renderBadge, renderButton, renderCard, renderMeter, renderMuted, renderPager, renderTable, renderTile,
} from "./dom.js";
import { renderJobState } from "./jobs.js";
import { renderNodes, renderRejections } from "./nodes.js";

const ROUND_PAGE_SIZE = 30;
const NODE_PAGE_SIZE = 50;

export function createJobPage(user, jobName, refreshPage) {
  const jobPath = `jobs/${jobName}`;
  let skippedRoundCount = 0; // the number of newest rounds that are not shown
  let nodeOffset = 0;
  const renderRoundPager = (total) => total > ROUND_PAGE_SIZE && h("span", { class: "pager" },
    h("button", {
      disabled: skippedRoundCount + ROUND_PAGE_SIZE >= total,
      onclick: () => refreshPage((skippedRoundCount += ROUND_PAGE_SIZE)),
    }, "Earlier"),
    h("button", { disabled: !skippedRoundCount, onclick: () => refreshPage((skippedRoundCount -= ROUND_PAGE_SIZE)) }, "Later"));
  const components = {
    heading: createComponent((job, hasModel) => h("div", { class: "title" },
      h("div", null, h("h1", null, job.name, renderJobState(job)), h("p", { class: "purpose" }, renderFreeText(job.purpose))),
      h("div", { class: "buttons" }, renderVoteButtons(user, jobPath, job),
        hasModel && renderButton("Download model", () => downloadFile(`${jobPath}/model`), "primary")))),
    statusMessage: createComponent((text) => text && h("p", { class: "note" }, text)),
    tiles: createComponent(renderSummaryTiles),
    progress: createComponent((job, progress, lastMeasuredRound) => h("div", { class: "two-columns" },
      renderChart(progress.curve, job, progress.headline), renderAttestations(user, job, progress, lastMeasuredRound))),
    nodes: createComponent((nodePage, rounds, layerNames) => renderNodes(user, nodePage.items, rounds, layerNames,
      renderPager(nodeOffset, NODE_PAGE_SIZE, nodePage.total, (newOffset) => refreshPage((nodeOffset = newOffset))))),
    rejections: createComponent((nodePage, roundPage) =>
      renderRejections(nodePage.items, roundPage.items, renderRoundPager(roundPage.total))),
    pool: createComponent(renderPool),
    audit: createComponent((auditState) => renderAudit(user, jobPath, auditState, refreshPage)),
    requirements: createComponent((job) => renderRequirements(user, jobPath, job)),
    organisations: createComponent((organisations) => renderOrganisations(user, organisations)),
  };

  async function loadData() {
    const job = await getJson(jobPath);
    // Components with buttons get only the fields that do not change every round, so they are not rendered again.
    const { waiting: statusMessage, final_rounds: finalRoundCount, ...stableFields } = job;
    const ownOrganisation = job.organisations.find(({ name }) => name === user.organisation);
    const isMember = ["approved", "left"].includes(ownOrganisation?.answer);
    components.heading.update(stableFields, isMember && finalRoundCount > 0);
    components.statusMessage.update(statusMessage);
    components.requirements.update(stableFields);
    components.organisations.update(job.organisations);
    if (job.phase !== "running" && !finalRoundCount) return;
    const lastRound = Math.max(1, finalRoundCount - skippedRoundCount);
    const roundOffset = Math.max(0, lastRound - ROUND_PAGE_SIZE);
    const [progress, nodePage, roundPage, auditState, pool] = await Promise.all([
      getJson(`${jobPath}/progress`),
      getJson(`${jobPath}/nodes?offset=${nodeOffset}&limit=${NODE_PAGE_SIZE}`),
      getJson(`${jobPath}/rounds?offset=${roundOffset}&limit=${lastRound - roundOffset}`),
      getJson(`${jobPath}/audit`),
      job.asks?.alpha && getJson(`${jobPath}/pool`).catch(() => null),
    ]);
    const lastMeasuredRound = roundPage.items.findLast((round) => Object.keys(round.metrics).length);
    components.tiles.update(job, progress);
    components.progress.update({ ...stableFields, final_rounds: finalRoundCount }, progress, lastMeasuredRound);
    components.nodes.update(nodePage, roundPage.items, progress.layers);
    components.rejections.update(nodePage, roundPage);
    if (pool) components.pool.update(pool);
    if (isMember) components.audit.update(auditState);
    if (auditState.state === "running") setTimeout(refreshPage, 500);
  }

  return { components: Object.values(components), dependsOnJob: (name) => name === jobName, loadData };
}

function renderSummaryTiles(job, { headline, curve }) {
  const rejectionCount = curve.reduce((sum, point) => sum + point.rejections, 0);
  return h("div", { class: "tiles" }, renderMetricTiles(headline),
    renderTile("Final rounds", `${job.final_rounds} of ${job.rounds}`, `each signed by ${job.quorum} or more`),
    renderTile("Rejected updates", rejectionCount, "in all rounds"),
    job.asks && renderTile("Samples pooled, α", formatAlpha(job.asks.alpha),
      job.asks.alpha ? `${job.asks.labels_leave ? "with" : "without"} labels` : "the job has no pool"));
}

function renderAttestations(user, job, { attested, dissented }, lastMeasuredRound) {
  const [metricName] = Object.keys(lastMeasuredRound?.metrics ?? {});
  const rows = Object.keys(attested).map((name) => {
    const value = lastMeasuredRound?.metrics_by_organisation[name]?.[metricName];
    return [
      h("span", { class: "nowrap" }, name, name === user.organisation && renderMuted(" (us)")),
      h("span", { class: "nowrap" }, renderMeter(attested[name] / (job.final_rounds || 1)), attested[name]),
      dissented[name] ? renderBadge(dissented[name], "red") : renderMuted("0"),
      value == null ? renderMuted("–") : getMetricStyle(metricName).formatValue(value),
    ];
  });
  return renderCard("Attestations", null,
    renderTable(["Organisation", "Agreed", "Dissented", metricName ? getMetricStyle(metricName).label : ""], rows),
    lastMeasuredRound && h("p", { class: "footnote" },
      `Each organisation recomputes every round. Round ${lastMeasuredRound.round} was signed by `,
      `${lastMeasuredRound.attested.join(", ")}, and its model's SHA-256 is `, h("code", null, lastMeasuredRound.model_sha256), "."));
}

function renderPool({ shares: contributions, ballots, sealed, accepted, purged }) {
  const rows = contributions.map(({ seat: clientIndex, samples: sampleCount, refusal }) => {
    const reason = refusal || Object.values(ballots).map((ballot) => ballot.refused[clientIndex]).find(Boolean);
    const badge = accepted.includes(clientIndex) ? ["In", "green"] : sealed || refusal ? ["Out", "red"] : ["Offered"];
    return [clientIndex, sampleCount, renderBadge(...badge), reason];
  });
  return renderCard("Pool", renderBadge(purged.length ? "Purged" : sealed ? "Sealed" : "Filling"),
    renderTable(["Client", "Samples", "Contribution", "Why"], rows, "No node has offered a contribution yet."));
}
