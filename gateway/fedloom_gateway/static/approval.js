// A job's requirements, the organisations' responses, and the dialogs in which an admin responds and votes.
import { getAllItems, postJson } from "./api.js";
import { renderDescription, renderFreeText, renderWarnings } from "./description.js";
import { h, openDialog, renderBadge, renderButton, renderCard, renderMuted, renderTable, renderTile } from "./dom.js";

const RESPONSE_VARIANTS = { approved: "green", declined: "red", left: "red", waiting: "amber" };
const ACTIONS_WITH_REASON = {
  decline: ["Decline", "We take no part in this job. An answer is final."],
  cancel: ["Vote to cancel", "The job ends once a quorum has voted so."],
  leave: ["Leave", "Our nodes and our aggregator stop taking part, for good. What they have sent stays."],
};

const isActionAllowed = (user, job, action) => user.role === "admin" && job.actions.includes(action);
export const formatAlpha = (alpha) => `${+(100 * alpha).toPrecision(6)}%`;

function renderReasonButton(user, jobPath, job, action) {
  const [label, effect] = ACTIONS_WITH_REASON[action];
  const renderReasonField = () => h("label", null,
    "Reason, which every organisation can read", h("input", { name: "reason", required: true, maxlength: 200 }));
  const openReasonDialog = () => openDialog(`${label}: ${job.name}`, [h("p", null, effect), renderReasonField()], label,
    (form) => postJson(`${jobPath}/${action}`, { reason: form.get("reason") }), "danger");
  return isActionAllowed(user, job, action) && renderButton(label, openReasonDialog);
}

export function renderVoteButtons(user, jobPath, job) {
  const openStartDialog = () => openDialog(`Start ${job.name} without the rest`,
    h("p", null, `It starts with the organisations that have approved, once ${job.quorum} have voted so. `,
      `With only ${job.quorum}, it has no independent majority, and one of them may have half of the nodes.`),
    "Vote to start", () => postJson(`${jobPath}/start`));
  return [
    isActionAllowed(user, job, "start") && renderButton("Start without the rest", openStartDialog),
    renderReasonButton(user, jobPath, job, "cancel"),
    renderReasonButton(user, jobPath, job, "leave"),
  ];
}

async function openApprovalDialog(jobPath, job) {
  const { alpha, nodes: maxNodeCount, description, digest } = job.asks;
  // A 409 means that this gateway manages no certificates, so the admin types the node names.
  const certificates = await getAllItems("certificates").catch((error) => (error.status === 409 ? null : Promise.reject(error)));
  const renderCheckbox = (properties, label) =>
    h("label", { class: "checkbox" }, h("input", { type: "checkbox", ...properties }), label);
  const checkboxes = certificates?.filter(({ state }) => state === "valid")
    .map(({ name }) => renderCheckbox({ name: "nodes", value: name }, name));
  const nodeFields = checkboxes ?? h("label", null, "Their names, separated by commas", h("input", { name: "nodes" }));
  const fields = [
    renderWarnings(description.warnings),
    h("p", null, h("b", null, `α = ${formatAlpha(alpha)}. `), description.summary[0], " ", description.summary.at(-1)),
    h("fieldset", null, h("legend", null, `Nodes to enter, up to ${maxNodeCount}`), nodeFields,
      renderCheckbox({ name: "none" }, "No node: we only validate and attest")),
    h("p", { class: "muted" }, "An answer is final, and is logged under your name."),
  ];
  openDialog(`Approve ${job.name}`, fields, "Approve", (form) => {
    const nodeNames = form.getAll("nodes").join().split(/[\s,]+/).filter(Boolean);
    if (nodeNames.length > 0 === form.has("none")) throw new Error("Choose either the nodes to enter, or no node.");
    return postJson(`${jobPath}/approve`, { nodes: nodeNames, digest });
  });
}

export function renderRequirements(user, jobPath, job) {
  const buttons = h("div", { class: "buttons" }, renderReasonButton(user, jobPath, job, "decline"),
    isActionAllowed(user, job, "approve") && renderButton("Approve…", () => openApprovalDialog(jobPath, job), "primary"));
  const title = `What ${job.proposer === user.organisation ? "this job" : job.proposer} asks of us`;
  const error = job.unreadable || job.unapprovable;
  const errorMessage = error && h("p", { class: "error" }, renderFreeText(error), " It cannot be approved.");
  if (!job.asks) return renderCard(title, buttons, errorMessage);
  const { alpha, labels_leave: sharesLabels, nodes: maxNodeCount, dataset, model, description, terms: jobSpec } = job.asks;
  const { budget } = jobSpec.privacy;
  return renderCard(title, buttons, h("div", { class: "description" },
    errorMessage,
    renderWarnings(description.warnings),
    h("div", { class: "tiles" },
      budget
        ? renderTile("Privacy budget", `ε = ${budget.epsilon}`, "bounds what updates reveal", "green")
        : renderTile("Privacy budget", "None", "updates can reveal samples", "amber"),
      renderTile("Samples pooled, α", formatAlpha(alpha), "of each node's samples", alpha ? "amber" : ""),
      sharesLabels
        ? renderTile("Labels pooled", "Yes", "with those samples", "red")
        : renderTile("Labels pooled", "No", "none goes to a pool"),
      renderTile("Our nodes", maxNodeCount, "at most"),
      renderTile("Dataset", dataset, `for the model ${model}`)),
    renderDescription(description)));
}

export function renderOrganisations(user, organisations) {
  const renderRow = (organisation) => [
    [organisation.name, organisation.name === user.organisation && renderMuted(" (us)")],
    renderBadge(organisation.answer, RESPONSE_VARIANTS[organisation.answer]),
    [`${organisation.nodes.length} of ${organisation.seats} `, renderMuted(organisation.nodes.join(", "))],
    [
      organisation.votes_to_start && renderBadge("start", "blue"),
      organisation.votes_to_cancel != null && renderBadge("cancel", "red"),
    ],
    renderFreeText(organisation.reason || organisation.votes_to_cancel || ""),
  ];
  return renderCard("Organisations", null,
    renderTable(["Organisation", "Answer", "Nodes", "Votes to", "Reason"], organisations.map(renderRow)));
}
