// The page that lists, issues, renews and revokes the organisation's node certificates.
import { getJson, postJson, saveFile } from "./api.js";
import { createComponent, formatTime, h, openDialog, renderBadge, renderButton, renderCard, renderMuted, renderPager, renderTable } from "./dom.js";

const PAGE_SIZE = 50;
const EXPIRY_WARNING_MS = 30 * 24 * 3600 * 1000;
const POLL_INTERVAL_MS = 3000;
const PENDING_NOTE = "A pending revocation is not on the ledger yet, and is retried automatically. Until then, only our own store refuses the node.";
const LOCAL_NOTE = "The ledger is unreachable. This is the local register, which may be out of date.";
const GRANT_INSTRUCTIONS = "Your browser saves the grant. It is public: give it to the node's operator, for `fedloom cert accept`.";

const hasPendingRevocation = (items) => items.some(({ state }) => state === "pending");
const renderNotes = (notes) => notes.length > 0 && h("p", { class: "note" }, notes.join(" "));
const saveGrant = (grant) => saveFile(JSON.stringify(grant, null, 2), `${grant.connection.name}.grant.json`);

const openIssueDialog = () => openDialog("Issue a certificate",
  [
    h("label", null, "The node's request, from `fedloom cert request`", h("textarea", { name: "request", required: true, rows: 8 })),
    h("p", { class: "muted" }, GRANT_INSTRUCTIONS),
  ],
  "Issue", (form) => postJson("certificates", { request: form.get("request") }).then(saveGrant));

const openRenewDialog = (nodeName) => openDialog(`Renew ${nodeName}`, h("p", null, GRANT_INSTRUCTIONS),
  "Renew", () => postJson(`certificates/${nodeName}/renew`, {}).then(saveGrant));

const openRevokeDialog = (nodeName) => openDialog(`Revoke ${nodeName}`,
  h("p", null, "The ledger and every store will refuse this node. That cannot be undone."),
  "Revoke", () => postJson(`certificates/${nodeName}/revoke`).catch((error) => {
    dispatchEvent(new Event("changed")); // The list shows a pending revocation behind the dialog's message.
    throw error;
  }), "danger");

function renderCertificateState(state, expires) {
  if (state === "pending") return renderBadge("revocation pending", "amber");
  if (state !== "valid") return renderBadge(state, "red");
  return new Date(expires) - Date.now() < EXPIRY_WARNING_MS ? renderBadge("expires soon", "amber") : renderBadge(state, "green");
}

export function createCertificatesPage(user, refreshPage) {
  let offset = 0, pollTimer;
  const isAdmin = user.role === "admin";
  const renderRow = ({ name, state, serial, issued, expires }) => [
    h("b", null, name),
    renderCertificateState(state, expires),
    issued && formatTime(issued),
    expires && formatTime(expires),
    serial ? h("code", { title: serial }, serial.slice(0, 12)) : renderMuted("not in the local register"),
    isAdmin && !["pending", "revoked"].includes(state) && h("div", { class: "buttons" },
      renderButton("Renew", () => openRenewDialog(name)), renderButton("Revoke", () => openRevokeDialog(name))),
  ];
  const list = createComponent(({ items, total, from_ledger: isFromLedger }) => renderCard("Our nodes' certificates",
    [
      renderPager(offset, PAGE_SIZE, total, (newOffset) => refreshPage((offset = newOffset))),
      isAdmin && renderButton("Issue…", openIssueDialog, "primary"),
    ],
    renderNotes([hasPendingRevocation(items) && PENDING_NOTE, !isFromLedger && LOCAL_NOTE].filter(Boolean)),
    renderTable(["Node", "State", "Issued", "Expires", "Serial", ""], items.map(renderRow), "No node has a certificate yet.")));
  async function loadData() {
    const page = await getJson(`certificates?offset=${offset}&limit=${PAGE_SIZE}`);
    list.update(page);
    clearTimeout(pollTimer);
    // No server-sent event announces that a revocation has completed.
    if (hasPendingRevocation(page.items) || !page.from_ledger) pollTimer = setTimeout(refreshPage, POLL_INTERVAL_MS);
  }
  return { components: [list], loadData };
}
