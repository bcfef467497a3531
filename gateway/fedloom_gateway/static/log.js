// The page of the action log.
import { downloadFile, getJson } from "./api.js";
import { createComponent, formatTime, h, renderBadge, renderButton, renderCard, renderMuted, renderPager, renderTable } from "./dom.js";

const PAGE_SIZE = 50;
const OUTCOME_VARIANTS = { done: "green", failed: "red", pending: "amber", unknown: "amber" };

function renderRow({ time, person, action, subject, detail, outcome }) {
  const [, status, errorMessage] = /^(\w+):?(.*)$/s.exec(outcome);
  return [
    h("span", { class: "nowrap" }, formatTime(time)),
    person,
    action,
    subject,
    h("span", { class: "free-text" }, detail, renderMuted(errorMessage)),
    renderBadge(status, OUTCOME_VARIANTS[status]),
  ];
}

export function createLogPage(user, refreshPage) {
  let offset = 0;
  const list = createComponent(({ items, total }) => renderCard("Log",
    [
      renderPager(offset, PAGE_SIZE, total, (newOffset) => refreshPage((offset = newOffset))),
      renderButton("Export as CSV", () => downloadFile("log.csv").then(refreshPage)),
    ],
    renderTable(["When", "Who", "Action", "Subject", "Detail", "Outcome"], items.map(renderRow), "Nothing has been done yet.")));
  return {
    components: [list],
    dependsOnJob: () => true,
    loadData: async () => list.update(await getJson(`log?offset=${offset}&limit=${PAGE_SIZE}`)),
  };
}
