// Fixes to the theme's pages.

// Close a sidebar dialog when one of its links is followed.
for (const dialog of document.querySelectorAll("dialog[id$=sidebar-modal]")) {
  dialog.addEventListener("click", (event) => event.target.closest("a[href]") && dialog.close());
}

// Prevent a line break between an inline formula and adjacent punctuation.
for (const formula of document.querySelectorAll("span.math")) {
  const { previousSibling: before, nextSibling: after } = formula;
  const prefix = before?.data?.match(/[(“]+$/)?.[0] ?? "";
  const suffix = after?.data?.match(/^[.,:;?!)”’-]+/)?.[0] ?? "";
  if (!prefix && !suffix) continue;
  if (prefix) before.data = before.data.slice(0, -prefix.length);
  if (suffix) after.data = after.data.slice(suffix.length);
  const wrapper = Object.assign(document.createElement("span"), { className: "ac-nowrap" });
  formula.replaceWith(wrapper);
  wrapper.append(prefix, formula, suffix);
}

// Save the expanded solutions and code, and the scroll offset, in the history entry. Back and Reload restore them.
const savedState = history.state; // sphinx_highlight.js overwrites it on DOMContentLoaded
window.addEventListener("load", async () => {
  const collapsibles = [...document.querySelectorAll("article :is(details, .admonition.toggle)")];
  const isExpanded = (element) => element.matches("[open], .toggle:not(.toggle-hidden)");
  collapsibles.forEach((element, k) => {
    if (savedState?.expanded?.[k] && !isExpanded(element)) element.querySelector("summary, .toggle-button").click();
  });
  await window.MathJax?.startup?.promise; // typesetting changes the page's height
  await document.fonts.ready;
  if (savedState?.scrollY) scrollTo({ top: savedState.scrollY, behavior: "instant" });
  const saveState = () => history.replaceState({ scrollY, expanded: collapsibles.map(isExpanded) }, "");
  for (const type of ["click", "scrollend"]) window.addEventListener(type, saveState);
  document.addEventListener("toggle", saveState, { capture: true });
  saveState();
});

// Print in the light theme.
const root = document.documentElement;
let screenTheme;
window.addEventListener("beforeprint", () => {
  screenTheme = root.dataset.theme;
  root.dataset.theme = "light";
});
window.addEventListener("afterprint", () => (root.dataset.theme = screenTheme));
