// The filters and the open cell live in the address, so that any view can be linked to.
const form = find("#filters");
const controls = [...form.querySelectorAll("[name]")];
const bySeconds = cells.toSorted((a, b) => b.seconds - a.seconds);
const lists = [...document.querySelectorAll(".list")].map((list) => ({
  list,
  entries: [...list.querySelectorAll("[data-cells]")].map((entry) => [entry, entry.dataset.cells.trim().split(" ").map(Number)]),
}));
let drawnFilters;

const activeFilters = () => new URLSearchParams(controls.filter(({ value }) => value).map(({ name, value }) => [name, value]));

function drawList({ list, entries }, selected, size = Number(list.dataset.size)) {
  let matches = 0;
  for (const [entry, positions] of entries) {
    const hidden = !positions.some((position) => selected[position]) || ++matches > size;
    if (entry.hidden !== hidden) entry.hidden = hidden;
  }
  list.classList.add("drawn");
  list.querySelector(".empty").hidden = matches > 0;
  const more = list.querySelector(".more");
  more.hidden = matches <= size;
  more.textContent = `Show more (${(matches - size).toLocaleString("en")} left)`;
  more.onclick = () => drawList({ list, entries }, selected, size + 200);
}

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
  for (const list of lists) drawList(list, selected);
  for (const table of document.querySelectorAll("[data-subject]")) table.hidden = filters.has("subject") && filters.get("subject") !== table.dataset.subject;
  drawGrid(shown);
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
  history[method](null, "", `#${address}`.replaceAll("%2F", "/"));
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
  if (!dialog.open && find("#unknown-cell").hidden) writeAddress("replaceState");
});
window.addEventListener("hashchange", readAddress);

// Links to a cell or a section keep the filters.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#cell='], nav a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (link.closest("nav")) {
    const section = find(link.hash);
    section.tabIndex = -1;
    section.focus();
    section.scrollIntoView();
  } else {
    writeAddress(dialog.open ? "replaceState" : "pushState", new URLSearchParams(link.hash.slice(1)).get("cell"));
    readAddress();
  }
});

readAddress();
