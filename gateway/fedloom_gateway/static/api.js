// The REST API client. The token is kept in this tab's session storage, and is sent only in a header.
import { h } from "./dom.js";

export const session = {
  get token() { return sessionStorage.getItem("token"); },
  signIn(token) { sessionStorage.setItem("token", token); },
  signOut(reason = "") {
    sessionStorage.removeItem("token");
    dispatchEvent(new CustomEvent("signedout", { detail: reason }));
  },
};

// Return a successful response, or throw an Error with the response's `status`. A 401 also signs the user out.
async function sendRequest(path, options = {}) {
  const headers = { authorization: `Bearer ${session.token}`, "content-type": "application/json" };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The gateway is unreachable. Check that it is running.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  if (response.status === 401) session.signOut(detail);
  throw Object.assign(new Error(detail), { status: response.status });
}

export const getJson = async (path) => (await sendRequest(path)).json();

export async function postJson(path, body) {
  const response = await sendRequest(path, { method: "POST", body: JSON.stringify(body) });
  return response.status === 204 ? null : response.json();
}

// Return the items of every page of the list at `path`.
export async function getAllItems(path) {
  const items = [];
  for (;;) {
    const page = await getJson(`${path}?offset=${items.length}&limit=100`);
    items.push(...page.items);
    if (items.length >= page.total) return items;
  }
}

export async function downloadFile(path) {
  const response = await sendRequest(path);
  saveFile(await response.blob(), /filename="(.+)"/.exec(response.headers.get("content-disposition"))[1]);
}

export function saveFile(content, fileName) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Call `onEvent` for each server-sent event, and reconnect until `signal` aborts. EventSource cannot send the
// authorization header, so the stream is parsed here.
export async function subscribeToEvents(signal, onEvent, onDisconnect) {
  while (!signal.aborted) {
    try {
      const reader = (await sendRequest("events", { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let partialLine = "", chunk; !(chunk = await reader.read()).done; ) {
        const lines = (partialLine + chunk.value).split("\n");
        partialLine = lines.pop();
        for (const line of lines) if (line.startsWith("data: ")) onEvent(JSON.parse(line.slice(6)));
      }
    } catch {
      if (!signal.aborted) onDisconnect();
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
