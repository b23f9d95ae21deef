// The filters and the open cell live in the address, so that any view can be linked to.
const form = find("#filters");
const controls = [...form.querySelectorAll("[name]")];
const bySeconds = cells.toSorted((a, b) => b.seconds - a.seconds);
let drawnFilters;

const activeFilters = () => new URLSearchParams(controls.filter(({ value }) => value).map(({ name, value }) => [name, value]));

function drawSlowest(selected) {
  const rows = bySeconds.filter((cell) => selected[cell.position]).slice(0, 10).map((cell) =>
    element("tr", {},
      element("td", { class: "text" }, element("a", { href: cellHash(cell) }, cell.id)),
      element("td", {}, seconds(cell))));
  find("#slowest tbody").replaceChildren(...rows);
}

function applyFilters() {
  const filters = activeFilters();
  if (drawnFilters === `${filters}`) return;
  drawnFilters = `${filters}`;
  const shown = select(filters);
  const selected = new Uint8Array(cells.length);
  for (const cell of shown) selected[cell.position] = 1;
  for (const list of document.querySelectorAll(".list")) drawList(list, selected);
  for (const section of document.querySelectorAll("[data-for-one-subject]")) section.hidden = !filters.has("subject");
  for (const table of document.querySelectorAll("[data-subject]")) table.hidden = filters.has("subject") && filters.get("subject") !== table.dataset.subject;
  drawGrid(shown, filters.has("q"));
  drawSlowest(selected);
  find("#count").textContent = (drawnFilters && `${shown.length.toLocaleString("en")} of `) + plural(cells.length, "cell");
  find("#clear").hidden = !drawnFilters;
}

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    const value = address.get(control.name) ?? "";
    // A link from another run may ask for what this one lacks. It must then select nothing, not everything.
    if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
    control.value = value;
  }
  applyFilters();
  const id = address.get("cell");
  const cell = id && cells.find((cell) => cell.id === id);
  find("#unknown-cell").hidden = !id || Boolean(cell);
  find("#unknown-cell").textContent = `This run has no cell ${id}.`;
  if (cell) showCell(cell);
  else dialog.close();
}

function writeAddress(method, cellId) {
  const address = activeFilters();
  if (cellId) address.set("cell", cellId);
  const isOurStep = method === "pushState" || Boolean(cellId && history.state?.isOurStep);
  history[method]({ isOurStep }, "", `#${address}`.replaceAll("%2F", "/"));
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  applyFilters();
  writeAddress("replaceState");
});
find("#clear").addEventListener("click", () => {
  form.reset();
  form.dispatchEvent(new Event("input"));
  find("#search").focus();
});
dialog.addEventListener("close", () => {
  if (dialog.open || !find("#unknown-cell").hidden || !new URLSearchParams(location.hash.slice(1)).has("cell")) return;
  // Opening the cell made a step for the Back button, which closing it must not leave behind.
  if (history.state?.isOurStep) history.back();
  else writeAddress("replaceState");
});
window.addEventListener("hashchange", readAddress);

// A link to a cell keeps the filters.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#cell=']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  writeAddress(dialog.open ? "replaceState" : "pushState", new URLSearchParams(link.hash.slice(1)).get("cell"));
  readAddress();
});

readAddress();
