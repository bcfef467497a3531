// The audit card of a job's page.
import { downloadFile, postJson } from "./api.js";
import { formatTime, h, renderBadge, renderButton, renderCard, renderMuted } from "./dom.js";

const STATE_BADGES = {
  running: ["Running", "blue"],
  verified: ["Verified", "green"],
  incomplete: ["Incomplete", "amber"],
  failed: ["Failed", "red"],
  error: ["Not carried out", "amber"],
};

const renderList = (title, lines) =>
  lines.length > 0 && h("div", null, h("h3", null, title), h("ul", null, lines.map((line) => h("li", null, line))));

export function renderAudit(user, jobPath, { state, status, ended, error, audit }, refreshPage) {
  const isAdmin = user.role === "admin";
  const buttons = h("div", { class: "buttons" },
    audit && renderButton("Download report", () => downloadFile(`${jobPath}/audit/report`)),
    audit && isAdmin && renderButton("Download bundle", () => downloadFile(`${jobPath}/audit/bundle`)),
    isAdmin && state !== "running" && renderButton("Run an audit", () => postJson(`${jobPath}/audit`).then(refreshPage)));
  const badge = STATE_BADGES[status ?? state];
  const title = ["Audit", badge && renderBadge(...badge), ended && renderMuted(formatTime(ended))];
  return renderCard(title, buttons,
    audit && h("p", { class: status === "incomplete" ? "note" : "" }, audit.summary),
    h("p", { class: "error" }, error || audit?.failure),
    audit
      ? [
        renderList("Missing", audit.missing), renderList("Findings", audit.findings),
        renderList("Proved", audit.proved), renderList("Not proved", audit.unproved),
      ]
      : h("p", { class: "muted" }, "An audit checks the ledger's signatures and recomputes every round from the updates."));
}
