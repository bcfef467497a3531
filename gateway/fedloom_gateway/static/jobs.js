// The page that lists all jobs.
import { getJson } from "./api.js";
import { renderFreeText } from "./description.js";
import { createComponent, h, renderBadge, renderCard, renderMeter, renderMuted, renderPager, renderTable } from "./dom.js";

const PAGE_SIZE = 25;
// By termination reason for a job that has ended, otherwise by phase.
const STATE_BADGES = {
  proposed: ["Proposed"],
  ready: ["Starting", "blue"],
  running: ["Running", "blue"],
  rounds: ["Finished", "green"],
  target: ["Target reached", "green"],
  cancelled: ["Cancelled", "red"],
  abandoned: ["Abandoned", "red"],
};

export const renderJobState = (job) =>
  job.actions.includes("decline") ? renderBadge("Awaits our answer", "amber") : renderBadge(...STATE_BADGES[job.ending || job.phase]);

const renderRow = (job) => [
  h("a", { href: `#/jobs/${job.name}`, class: "name" }, job.name),
  renderJobState(job),
  renderFreeText(job.purpose),
  job.proposer,
  h("span", { class: "nowrap" }, renderMeter(job.final_rounds / job.rounds), renderMuted(`${job.final_rounds} of ${job.rounds}`)),
];

export function createJobsPage(user, refreshPage) {
  let offset = 0;
  const list = createComponent(({ items, total }) =>
    renderCard("Jobs", renderPager(offset, PAGE_SIZE, total, (newOffset) => refreshPage((offset = newOffset))),
      renderTable(["Job", "State", "Purpose", "Proposed by", "Rounds"], items.map(renderRow),
        ["There is no job yet. Propose one with ", h("code", null, "fedloom jobs propose"), "."])));
  return {
    components: [list],
    dependsOnJob: () => true,
    loadData: async () => list.update(await getJson(`jobs?offset=${offset}&limit=${PAGE_SIZE}`)),
  };
}
