"use strict";
// The server renders everything. This adds keys, a theme, and fetches the parts that load on demand.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const isShown = (element) => element.checkVisibility();
const root = document.documentElement;

function setTheme(theme) {
  if (theme) root.dataset.theme = theme;
  try {
    if (theme) localStorage.theme = theme;
    else if (localStorage.theme) root.dataset.theme = localStorage.theme;
  } catch {} // a sandboxed page has no storage
}
setTheme();

// Only the latest request for an element may fill it.
async function load(element, url) {
  const mine = (element.pending = Symbol());
  element.ariaBusy = "true";
  let text, ok;
  try {
    const response = await fetch(url);
    ok = response.ok;
    text = ok ? await response.text() : (await response.json()).error;
  } catch {
    [ok, text] = [false, "The viewer does not answer. Is it still running?"];
  }
  if (element.pending !== mine) return;
  element[ok ? "innerHTML" : "textContent"] = text;
  element.ariaBusy = null;
  for (const piece of all("[data-into]", element)) document.getElementById(piece.dataset.into)?.append(piece);
  watch(element);
}

const appearing = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting && isShown(target)) fill(target);
});

function fill(element) {
  const url = element.dataset.load;
  delete element.dataset.load;
  appearing.unobserve(element);
  if (url) load(element, url);
}

function watch(within) {
  for (const element of all("[data-load]", within)) if (!element.closest("details")) appearing.observe(element);
}

function mark(at) {
  const row = all("[data-row][data-at]").find((each) => each.dataset.at === at);
  for (const other of all(".timeline [aria-current]")) other.ariaCurrent = null;
  if (!row) return;
  row.ariaCurrent = "step";
  row.scrollIntoView({ block: "nearest" });
  document.getElementById("pane").scrollTop = 0;
  return row;
}

function select(at, how) {
  const row = mark(at);
  if (row.hash) return how === "pushState" ? location.assign(row.hash) : location.replace(row.hash);
  if (how) history[how](at, "", row.href);
  load(document.getElementById("pane"), `${row.href}/parts/pane`);
}

function move(by) {
  const rows = all("[data-row]").filter(isShown);
  const now = rows.findIndex((row) => row.ariaCurrent);
  const next = rows[Math.max(0, Math.min(rows.length - 1, now + by))];
  if (!next) return;
  if (document.getElementById("pane")) select(next.dataset.at, "replaceState");
  else {
    if (now >= 0) rows[now].ariaCurrent = null;
    next.ariaCurrent = "true";
    next.scrollIntoView({ block: "nearest" });
  }
  (next.matches("tr") ? next.querySelector("a[href]") : next)?.focus({ preventScroll: true });
}

// A job answers 202 for as long as it runs.
async function follow(progress) {
  const response = await fetch(location.href, { redirect: "manual" }).catch(() => null);
  if (response?.status !== 202) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  progress.replaceChildren(...page.getElementById("progress").childNodes);
  setTimeout(follow, 250, progress);
}

// Text with control characters comes as JSON, since the page shows those as escapes.
async function copy(button) {
  const exact = button.parentElement.querySelector("[data-exact]");
  try {
    await navigator.clipboard.writeText(button.dataset.copy ? JSON.parse(button.dataset.copy) : exact.textContent);
    button.textContent = "Copied";
  } catch {
    exact.closest("details.exact")?.setAttribute("open", "");
    getSelection().selectAllChildren(exact);
    button.textContent = "Selected";
  }
}

// The form is not sent while a field that is meant to be JSON is not, unless its box is ticked.
function checkJson(field) {
  let fault = "";
  try {
    if (new RegExp(`^${field.dataset.jsonIf}`).test(field.value)) JSON.parse(field.value);
  } catch (error) {
    fault = `This is not JSON: ${error.message}`;
  }
  const holder = field.closest(".field");
  holder.querySelector("output").textContent = fault;
  holder.querySelector(".fault input").required = Boolean(fault);
}

function countTicks() {
  const button = document.getElementById("compare");
  if (button) button.disabled = all("#pair :checked").length !== 2;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) return event.key === "Escape" && event.target.blur();
  const arrows = event.target.closest(".timeline") ? { ArrowDown: 1, ArrowUp: -1 } : {};
  const by = { j: 1, k: -1, ...arrows }[event.key];
  const target = event.key === "x"
    ? document.querySelector("tr[aria-current] [type=checkbox]")
    : all("[data-key]").find((each) => each.dataset.key === event.key && isShown(each));
  if (by) move(by);
  else if (target) target.type === "search" ? target.focus() : target.click();
  else return;
  event.preventDefault();
});

addEventListener("click", (event) => {
  const step = event.target.closest("a[data-at]");
  const { ask } = event.target.dataset;
  if (step && document.getElementById("pane") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    select(step.dataset.at, "pushState");
    const pane = document.getElementById("pane");
    if (pane.offsetTop > pane.previousElementSibling.offsetTop) pane.scrollIntoView(); // it is below on a narrow screen
  } else if (event.target.matches("[data-copy]")) copy(event.target);
  else if (ask) {
    const holder = event.target.closest("div");
    holder.textContent = "Reading…";
    load(holder, ask);
  } else if (event.target.id === "theme") {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    setTheme(isDark ? "light" : "dark");
  }
});

addEventListener("toggle", (event) => all(":scope > [data-load], :scope > .pair > [data-load]", event.target).forEach(fill), true);
addEventListener("change", (event) => (event.target.matches(".filters select") ? event.target.form.submit() : countTicks()));
addEventListener("input", (event) => event.target.matches("[data-json-if]") && checkJson(event.target));
addEventListener("pageshow", countTicks);

addEventListener("DOMContentLoaded", () => {
  const url = new URL(location);
  url.searchParams.delete("token"); // the cookie has it now, and a copied link must not
  if (url.href !== location.href) history.replaceState(null, "", url);
  watch(document);
  const current = document.querySelector(".timeline [aria-current]");
  if (current) {
    const linked = () => location.hash.replace("#step-", "") || current.dataset.at;
    mark(linked())?.scrollIntoView({ block: "center" });
    scrollTo(0, 0);
    addEventListener("popstate", (event) => (current.hash ? mark(linked()) : select(event.state ?? current.dataset.at)));
  }
  const progress = document.getElementById("progress");
  if (progress) follow(progress);
  const further = document.querySelector("[data-follow]");
  if (further) location.replace(further.href);
});
