// @ts-check
// This script fetches the view that the address names, again and again, and patches the page with it.

const REFRESH_MS = 2000;
const PATIENCE_MS = 45000;

/** @param {string} selector @param {ParentNode} within */
const find = (selector, within = document) => /** @type {HTMLElement} */ (within.querySelector(selector));
const [main, trouble] = [find("main"), find("#trouble")];
const dialog = /** @type {HTMLDialogElement} */ (find("dialog"));
const page = { route: "", shown: "", shownAt: "", turn: 0, timer: 0, isActing: false, isCutOff: false };

/** @param {string} path @param {RequestInit} options @param {string | null} secret @returns {Promise<string>} */
async function ask(path, options = {}, secret = localStorage.getItem("secret")) {
  const headers = { Authorization: `Bearer ${secret}` };
  const response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    // With no TLS, another program may take the port, so the secret is not sent again unasked.
    page.isCutOff = location.protocol === "http:";
    throw new Error(page.isCutOff ? "`sluice dashboard` does not answer. If it still runs, reload this page. If not, start it again." : "The coordinator does not answer.");
  });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

/** @param {HTMLElement} place @param {unknown} error @param {string} preface */
function complain(place, error, preface = "") {
  const text = preface + (error instanceof Error ? error.message : error);
  // An unchanged alert is left alone, or a screen reader would read it out again.
  if (place.textContent !== text) place.textContent = text;
  place.hidden = false;
}

/** @param {Node | undefined} node */
const keyOf = (node) => (node instanceof HTMLElement && (node.id || node.dataset.key)) || "";

/**
 * Changes only what differs, so that focus, scrolling and selections stay. An element with a key never becomes
 * another, or the button that has the focus might.
 * @param {Node} old @param {Node} wanted
 */
function patch(old, wanted) {
  const children = [...wanted.childNodes];
  const keys = new Set(["", ...children.map(keyOf)]);
  [...old.childNodes].filter((own) => !keys.has(keyOf(own))).forEach((gone) => gone.remove());
  /** @type {ChildNode | null} */
  let own = old.firstChild;
  for (const child of children) {
    if (!own || keyOf(own) !== keyOf(child)) {
      old.insertBefore(child, own);
      continue;
    }
    const mine = own;
    own = own.nextSibling;
    if (mine.isEqualNode(child)) continue;
    if (mine instanceof Element && child instanceof Element && mine.tagName === child.tagName) {
      for (const name of mine.getAttributeNames()) if (!child.hasAttribute(name)) mine.removeAttribute(name);
      for (const { name, value } of child.attributes) if (mine.getAttribute(name) !== value) mine.setAttribute(name, value);
      patch(mine, child);
    } else mine.replaceWith(child);
  }
  [...old.childNodes].slice(children.length).forEach((surplus) => surplus.remove());
}

/** @param {string} route */
const pathOf = (route) => route.split("?")[0];

/** @param {string} query */
function list(query) {
  location.hash = `#${pathOf(page.route)}?${query}`;
}

/** @param {string} route @param {string} html */
function show(route, html) {
  const began = performance.now();
  const template = document.createElement("template");
  template.innerHTML = html;
  if (pathOf(route) === pathOf(page.route)) {
    // Another page or order of the same list keeps the focus. Its filters may have come from the browser's history.
    patch(main, template.content);
    if (route !== page.route) document.forms.namedItem("filters")?.reset();
  } else {
    main.replaceChildren(template.content);
    document.title = `${find("h1", main).textContent} · Sluice`;
    if (page.route && !document.activeElement?.closest("[role=search]")) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  Object.assign(page, { route, shown: html });
  // The measurement ends once the frame has been drawn.
  requestAnimationFrame(() => setTimeout(() => {
    performance.clearMeasures("view");
    performance.measure("view", { start: began });
  }));
}

async function refresh() {
  if (page.isCutOff) return;
  clearTimeout(page.timer);
  // Only a view is HTML. A link with `..` in it could otherwise have a report's text shown as that.
  const isView = new URL(`/view${location.hash.slice(1)}`, location.origin).pathname.startsWith("/view/");
  const [turn, route] = [++page.turn, isView && location.hash.startsWith("#/") ? location.hash.slice(1) : "/"];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${route.split(/[/?]/)[1]}` ? "page" : null;
  }
  try {
    const html = await ask(`/view${route}`);
    if (turn !== page.turn) return;
    if (html !== page.shown || route !== page.route) show(route, html);
    page.shownAt = new Date().toLocaleTimeString();
    trouble.hidden = true;
  } catch (error) {
    if (turn !== page.turn) return;
    // The view that is shown stays, marked as old, unless the user has asked for another one.
    if (route !== page.route) {
      main.replaceChildren();
      page.route = "none";
    }
    complain(trouble, error, route === page.route ? `Not live since ${page.shownAt}: ` : "");
  }
  const pause = Number(find("[data-refresh]")?.dataset.refresh ?? REFRESH_MS);
  page.timer = setTimeout(() => document.hidden || refresh(), pause);
}

/** Shows an error in the dialog, where it stays until it has been read. @param {unknown} error */
function report(error) {
  if (!dialog.open) {
    dialog.replaceChildren(/** @type {HTMLTemplateElement} */ (find("#failure")).content.cloneNode(true));
    dialog.showModal();
  }
  complain(find("[role=alert]", dialog), error);
}

/** @param {HTMLFormElement} form @param {HTMLElement | null} button */
const entriesOf = (form, button) => [...new FormData(form, button)].map(([name, value]) => [name, String(value)]);

/** @param {HTMLFormElement} form @param {HTMLElement | null} button */
async function act(form, button) {
  if (page.isActing) return;
  page.isActing = true;
  form.ariaBusy = "true";
  try {
    const body = new URLSearchParams(entriesOf(form, button));
    const html = await ask(`/act/${form.dataset.act}`, { method: "POST", body });
    if (html) {
      dialog.innerHTML = html;
      if (!dialog.open) dialog.showModal();
      (find("[autofocus]", dialog) ?? find("[data-close]", dialog)).focus();
    } else dialog.close();
    refresh();
  } catch (error) {
    report(error);
  }
  page.isActing = false;
  form.ariaBusy = null;
}

/** @param {string} id */
async function download(id) {
  const href = URL.createObjectURL(new Blob([await ask(`/csv/${id}`)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: `rollout-${id}.csv` }).click();
  URL.revokeObjectURL(href);
}

/** @param {KeyboardEvent} event */
function moveInMap(event) {
  const cell = /** @type {HTMLElement} */ (event.target);
  if (!cell.matches(".map a") || event.altKey || event.metaKey) return;
  const cells = /** @type {HTMLElement[]} */ ([...(cell.parentElement?.children ?? [])]);
  const [at, row] = [cells.indexOf(cell), cells.filter((it) => it.offsetTop === cells[0].offsetTop).length];
  /** @type {Record<string, number>} */
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - row, ArrowDown: at + row, Home: 0, End: cells.length - 1 };
  if (!(event.key in to)) return;
  event.preventDefault();
  cells[to[event.key]]?.focus();
}

/** @param {string | null} theme */
function setTheme(theme) {
  if (!theme) return;
  document.documentElement.style.colorScheme = theme;
  localStorage.setItem("theme", theme);
}

async function leave() {
  await ask("/session", { method: "DELETE" }).finally(() => localStorage.removeItem("secret"));
  location.reload();
}

async function start() {
  dialog.close();
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  try {
    if (token) {
      history.replaceState(null, "", "#/");
      // The same browser may open its link twice, and has the secret already.
      await ask("/session", { method: "POST" }, token).then(
        (secret) => localStorage.setItem("secret", secret),
        (spent) => ask("/view/context").catch(() => Promise.reject(spent)),
      );
    }
    if (token) page.route &&= "none";
    if (token || !find("#context").textContent) find("#context").innerHTML = await ask("/view/context");
    find("#leave").hidden = location.protocol === "http:";
    refresh();
  } catch (error) {
    complain(trouble, error);
  }
}

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  event.preventDefault();
  if (form.dataset.act) act(form, event.submitter);
  else if (form.id === "filters") list(String(new URLSearchParams(entriesOf(form, null).filter(([, value]) => value))));
  else location.hash = `#/nodes?find=${encodeURIComponent(String(new FormData(form).get("find")))}`;
});
document.addEventListener("click", (event) => {
  const { id, dataset } = /** @type {HTMLElement} */ (event.target);
  if ("close" in dataset && !page.isActing) dialog.close();
  if (event.target instanceof HTMLAnchorElement && dialog.contains(event.target)) dialog.close();
  if (dataset.query) list(dataset.query);
  if (id === "leave") leave().catch(report);
  if (dataset.csv) download(dataset.csv).catch(report);
  if (id === "theme") {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    setTheme((document.documentElement.style.colorScheme || system) === "dark" ? "light" : "dark");
  }
});
// A request that has been sent cannot be called back.
dialog.addEventListener("cancel", (event) => page.isActing && event.preventDefault());
document.addEventListener("keydown", moveInMap);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", start);
// All tabs share one session, so none may go on showing another person's name or data.
addEventListener("storage", ({ key }) => key === "secret" && location.reload());
setTheme(localStorage.getItem("theme"));
start();
