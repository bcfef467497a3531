// DOM builders and shared widgets. Strings only ever become text nodes; the content security policy forbids HTML sinks.

function populateElement(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Create an HTML element, with the hyperscript signature. Falsy children other than 0 are skipped.
export const h = (tag, properties, ...children) => populateElement(document.createElement(tag), properties, children);
export const createSvg = (tag, properties, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

// Create an element whose `update(...data)` calls `render` only if `data` has changed, so that a click or a text
// selection survives a refresh.
export function createComponent(render) {
  let renderedJson;
  const element = h("div", { class: "component" });
  element.update = (...data) => {
    const json = JSON.stringify(data);
    if (json === renderedJson) return;
    renderedJson = json;
    element.replaceChildren();
    populateElement(element, null, [render(...data)]);
  };
  return element;
}

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const renderCard = (title, controls, ...children) =>
  h("section", null, h("div", { class: "card-header" }, h("h2", null, title), controls), children);
export const renderMuted = (...children) => h("span", { class: "muted" }, children);
export const renderBadge = (text, variant = "") => h("span", { class: `badge ${variant}` }, text);
export const renderMeter = (fraction) => h("span", { class: "meter" }, h("i", { "--fraction": fraction }));
export const renderTile = (label, value, note, variant = "") =>
  h("div", { class: `tile ${variant}` }, h("span", null, label), h("b", null, value), h("span", null, note));
export const renderLegend = (entries) =>
  h("span", { class: "legend" }, entries.map(([label, colour]) => h("span", null, h("i", { "--colour": colour }), label)));

export function renderTable(columnNames, rows, emptyMessage) {
  if (!rows.length) return h("p", { class: "empty" }, emptyMessage);
  const bodyRows = rows.map((row) => h("tr", null, row.map((cell) => h("td", null, cell))));
  const headerRow = h("tr", null, columnNames.map((name) => h("th", null, name)));
  return h("div", { class: "scroll" }, h("table", null, h("thead", null, headerRow), h("tbody", null, bodyRows)));
}

// Render a button that is disabled while `action` runs. An error opens a dialog, except a 401, which signs the user out.
export function renderButton(label, action, variant = "") {
  const onclick = async ({ currentTarget }) => {
    currentTarget.disabled = true;
    try {
      await action();
    } catch (error) {
      if (error.status !== 401) openDialog(label, [h("p", { class: "error", role: "alert" }, error.message)]);
    }
    currentTarget.disabled = false;
  };
  return h("button", { type: "button", class: variant, onclick }, label);
}

// Render Previous and Next buttons that call `setOffset`, or nothing if `total` fits on one page.
export function renderPager(offset, pageSize, total, setOffset) {
  if (total <= pageSize) return null;
  const renderPageButton = (label, newOffset, disabled) =>
    h("button", { type: "button", disabled, onclick: () => setOffset(newOffset) }, label);
  return h("span", { class: "pager" },
    renderMuted(`${offset + 1}–${Math.min(total, offset + pageSize)} of ${total}`),
    renderPageButton("Previous", Math.max(0, offset - pageSize), !offset),
    renderPageButton("Next", offset + pageSize, offset + pageSize >= total));
}

// Open a modal form. `submitForm` receives its FormData; if it throws, the dialog stays open and shows the error.
export function openDialog(title, fields, submitLabel, submitForm, variant = "primary") {
  const errorMessage = h("p", { class: "error", role: "alert" });
  const submitButton = submitLabel && h("button", { class: variant }, submitLabel);
  const onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    try {
      await submitForm(new FormData(event.target));
      dialog.close();
      dispatchEvent(new Event("changed"));
    } catch (error) {
      errorMessage.textContent = error.message;
    }
    submitButton.disabled = false;
  };
  const closeButton = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const form = h("form", { onsubmit },
    h("h2", null, title), fields, errorMessage, h("div", { class: "buttons" }, closeButton, submitButton));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
