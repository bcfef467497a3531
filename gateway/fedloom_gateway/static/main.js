// The entry point: sign-in, the header, routing, and refreshing the current page on server-sent events.
// A page is { components, loadData(), dependsOnJob?(jobName) }.
import { getJson, session, subscribeToEvents } from "./api.js";
import { createCertificatesPage } from "./certificates.js";
import { h, renderMuted } from "./dom.js";
import { createJobPage } from "./job.js";
import { createJobsPage } from "./jobs.js";
import { createLogPage } from "./log.js";
import { createReferencePage } from "./reference.js";

const PAGES = {
  jobs: { label: "Jobs", createPage: createJobsPage },
  certificates: { label: "Certificates", createPage: createCertificatesPage },
  log: { label: "Log", createPage: createLogPage },
  api: { label: "API", createPage: createReferencePage },
};
const [header, main] = ["header", "page"].map((id) => document.getElementById(id));
const errorMessage = h("p", { class: "error", role: "alert" });
const healthIndicator = h("span", { class: "status" });
const renderBrand = () => h("a", { class: "brand", href: "#/jobs" }, h("img", { src: "icon.svg", alt: "" }), "Fedloom");
let user, currentPage, streamController, isLoading, isRefreshPending;

// Reload the current page's data. Loads never overlap: all calls made during one are coalesced into one more.
async function refreshPage() {
  isRefreshPending = isLoading;
  if (isLoading || !currentPage) return;
  isLoading = true;
  try {
    await currentPage.loadData();
    errorMessage.textContent = "";
  } catch (error) {
    errorMessage.textContent = error.message;
  }
  isLoading = false;
  if (isRefreshPending) refreshPage();
}

async function checkHealth() {
  const health = await fetch("api/health").then((response) => response.json()).catch(() => null);
  const unreachable = health ? ["ledger", "store"].filter((name) => !health[name]) : ["gateway"];
  healthIndicator.textContent = unreachable.length ? `No answer from the ${unreachable.join(" or ")}` : "Live";
  healthIndicator.classList.toggle("down", unreachable.length > 0);
}

// Show the page that `location.hash` names, or the job list if it is unknown or not allowed.
function renderRoute() {
  if (!user) return;
  const [, requestedPage, jobName] = location.hash.split("/");
  const allowedPages = Object.keys(PAGES).filter((name) => name !== "log" || user.role === "admin");
  const pageName = allowedPages.includes(requestedPage) ? requestedPage : "jobs";
  const links = allowedPages.map((name) =>
    h("a", { href: `#/${name}`, "aria-current": name === pageName && "page" }, PAGES[name].label));
  header.replaceChildren(renderBrand(), h("b", null, user.organisation), h("nav", null, links), healthIndicator,
    h("span", null, user.person, " ", renderMuted(user.role)), h("button", { onclick: () => session.signOut() }, "Sign out"));
  currentPage = pageName === "jobs" && jobName
    ? createJobPage(user, encodeURIComponent(jobName), refreshPage)
    : PAGES[pageName].createPage(user, refreshPage);
  const notices = user.notice ? [h("p", { class: "note", role: "status" }, user.notice)] : [];
  main.replaceChildren(errorMessage, ...notices, ...currentPage.components);
  refreshPage();
}

async function startSession() {
  user = await getJson("me");
  document.title = `${user.organisation} · Fedloom`;
  streamController = new AbortController();
  renderRoute();
  checkHealth();
  const handleEvent = (event) => (!event.job || currentPage?.dependsOnJob?.(event.job)) && refreshPage();
  subscribeToEvents(streamController.signal, handleEvent, checkHealth);
}

function showSignInForm(message) {
  streamController?.abort();
  user = currentPage = null;
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  const tokenInput = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[\\w\\-]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    session.signIn(tokenInput.value.trim());
    startSession().catch((error) => showSignInForm(error.message));
  };
  header.replaceChildren(renderBrand());
  main.replaceChildren(h("section", { class: "sign-in" }, h("form", { onsubmit },
    h("h1", null, "Sign in"),
    h("p", { class: "muted" }, "The gateway's operator makes tokens with ", h("code", null, "fedloom tokens create"), "."),
    h("label", null, "Token", tokenInput),
    h("p", { class: "error", role: "alert" }, message),
    h("button", { class: "primary" }, "Sign in"))));
  tokenInput.focus();
}

addEventListener("hashchange", renderRoute);
addEventListener("changed", refreshPage);
addEventListener("signedout", (event) => showSignInForm(event.detail));
setInterval(() => user && checkHealth(), 5000);
if (session.token) startSession().catch((error) => showSignInForm(error.message));
else showSignInForm();
