// The API reference page, rendered from the OpenAPI document.
import { getJson, saveFile } from "./api.js";
import { createComponent, h, renderBadge, renderButton, renderCard, renderMuted, renderTable } from "./dom.js";

// Render the spans between backticks as <code>.
const renderInlineCode = (text = "") => text.split("`").map((segment, index) => (index % 2 ? h("code", null, segment) : segment));

function formatType(schema = {}) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(formatType).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.items) return `[${formatType(schema.items)}]`;
  if (schema.additionalProperties?.constructor === Object) return `{name: ${formatType(schema.additionalProperties)}}`;
  return schema.type ?? "any";
}

const formatContent = (content) => Object.entries(content ?? {})
  .map(([mediaType, { schema }]) => (mediaType === "application/json" ? formatType(schema) : mediaType)).join(", ");

const renderFieldRow = (name, schema, required, description) => [
  h("code", null, name),
  h("code", null, formatType(schema)),
  [
    renderInlineCode(description),
    renderMuted(required ? "" : "default" in schema ? ` Default: ${JSON.stringify(schema.default)}` : " Optional."),
  ],
];

function renderOperation({ method, path, description, security, parameters = [], requestBody, responses }) {
  const roles = (security ?? []).flatMap((scheme) => Object.values(scheme).flat());
  const rows = [
    ...parameters.map((parameter) => renderFieldRow(parameter.name, parameter.schema, parameter.required, parameter.description)),
    ...(requestBody ? [["Body", h("code", null, formatContent(requestBody.content)), ""]] : []),
    ...Object.entries(responses).map(([statusCode, response]) =>
      [`Response ${statusCode}`, h("code", null, formatContent(response.content)), response.description]),
  ];
  const roleBadge = roles.includes("admin") ? renderBadge("admin", "amber") : renderBadge(security ? "viewer" : "anyone");
  return h("details", { class: "operation" },
    h("summary", null, h("code", null, h("b", null, method.toUpperCase()), " ", path), roleBadge,
      h("div", { class: "muted" }, renderInlineCode(description))),
    renderTable(["Part", "Type", ""], rows));
}

function renderSchema([name, { properties = {}, required = [] }]) {
  const rows = Object.entries(properties)
    .map(([key, schema]) => renderFieldRow(key, schema, required.includes(key), schema.description));
  return h("details", { class: "operation" }, h("summary", null, h("code", null, name)), renderTable(["Field", "Type", ""], rows));
}

export function createReferencePage() {
  const reference = createComponent((openApi) => {
    const operations = Object.entries(openApi.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ method, path, ...operation })));
    const tagNames = [...new Set(operations.map(({ tags }) => tags[0]))];
    return [
      h("div", { class: "title" },
        h("div", null, h("h1", null, openApi.info.title),
          h("p", { class: "purpose" }, renderInlineCode("Send your token as `Authorization: Bearer TOKEN`."))),
        renderButton("Download openapi.json", () => saveFile(JSON.stringify(openApi, null, 2), "openapi.json"))),
      tagNames.map((tag) => renderCard(tag, null, operations.filter(({ tags }) => tags[0] === tag).map(renderOperation))),
      renderCard("Types", null, Object.entries(openApi.components.schemas).map(renderSchema)),
    ];
  });
  return { components: [reference], loadData: async () => reference.update(await getJson("openapi.json")) };
}
