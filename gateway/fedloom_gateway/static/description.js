// A job's description, which the gateway derives from its spec, and text that other organisations wrote.
import { h, renderBadge, renderMuted, renderTable } from "./dom.js";

const MAX_EXPANDED_COLUMNS = 40;

// Render another organisation's text. Control characters and bidirectional overrides are shown as escapes.
export const renderFreeText = (text) => h("bdi", { class: "free-text" },
  text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`));

const renderList = (properties, items) => h("ul", properties, items.map((item) => h("li", null, item)));

export const renderWarnings = (warnings) =>
  warnings.length > 0 && renderList({ class: "error warnings", "aria-label": "Warnings" }, warnings);

const renderSection = ({ title, settings, notes }) => h("div", null,
  h("h3", null, title),
  h("dl", null, Object.entries(settings).map(([key, value]) => [h("dt", null, key), h("dd", null, value)])),
  notes.length > 0 && h("p", { class: "footnote" }, notes.join(" ")));

const renderColumn = ({ name, is_label: isLabel, encoding }) =>
  [isLabel ? renderBadge("label", "blue") : renderMuted("Feature"), renderFreeText(name), renderFreeText(encoding)];

// Every column's name is always visible, so that a proposer cannot hide one at the end of a long list.
function renderColumns(columns) {
  const table = renderTable(["Role", "Column", "Encoding"], columns.map(renderColumn));
  const renderName = ({ name, is_label: isLabel }) => h("code", null, isLabel && "label: ", renderFreeText(name));
  return h("div", { class: "columns" }, h("h3", null, `The job reads ${columns.length} columns`),
    columns.length <= MAX_EXPANDED_COLUMNS ? table : [
      h("div", { class: "chips" }, columns.map(renderName)),
      h("details", null, h("summary", null, "Their encodings"), table),
    ]);
}

export const renderDescription = ({ summary, sections, columns }) => [
  renderList(null, summary),
  columns.length > 0 && renderColumns(columns),
  h("div", { class: "settings" }, sections.map(renderSection)),
];
