// The matrix: a row for each case, and a column for each subject and mode.

// More slots than this would make a filter lag, so topics start folded and long ones come in parts.
const SLOT_BUDGET = 1500;
const grid = find("#grid");
// The reader's own choices, which outlast a change of filter.
const unfolded = new Map();

function drawGrid(shown, isSearch) {
  const modesOf = new Map();
  for (const [subject, own] of Map.groupBy(shown, (cell) => cell.subject)) {
    const modes = new Set(own.map((cell) => cell.mode));
    modesOf.set(subject, data.choices.mode.filter((mode) => modes.has(mode)));
  }
  const subjects = data.choices.subject.filter((subject) => modesOf.has(subject));
  const columns = subjects.flatMap((subject) =>
    modesOf.get(subject).map((mode, index, modes) => {
      const edges = `${index === 0 ? "first" : ""} ${index === modes.length - 1 ? "last" : ""}`;
      return { key: `${subject}/${mode}`, mode, edges };
    }),
  );
  const dense = columns.length > 12;
  const head = element("thead", {},
    element("tr", {}, element("td", { class: "name", rowspan: 2 }), subjects.map((subject) =>
      element("th", { scope: "colgroup", colspan: modesOf.get(subject).length, class: "first" }, subject))),
    element("tr", {}, columns.map(({ mode, edges }) =>
      element("th", { scope: "col", class: edges }, element("span", {}, mode)))),
  );

  const topics = [...Map.groupBy(shown, (cell) => cell.case.split(".")[0])];
  const slots = (own) => new Set(own.map((cell) => cell.case)).size * columns.length;
  const everythingFits = slots(shown) <= SLOT_BUDGET;
  let room = SLOT_BUDGET;
  const bodies = topics.map(([topic, own]) => {
    const fits = everythingFits || (own.some((cell) => cell.unexpected) && slots(own) <= room);
    // What a search finds is shown, even in a topic that the reader has folded.
    const wanted = isSearch ? room > 0 || unfolded.get(topic) : (unfolded.get(topic) ?? fits);
    if (wanted) room -= slots(own);
    return topicBody(topic, own, { columns, dense }, wanted);
  });
  const empty = element("p", { class: "empty" }, cells.length ? "No cell matches the filters." : "No cell ran.");
  grid.replaceChildren(shown.length ? element("table", { class: dense ? "dense" : "" }, head, bodies) : empty);
  refreshControls();
}

function row(heading, own, { columns }, content) {
  const byColumn = Map.groupBy(own, (cell) => `${cell.subject}/${cell.mode}`);
  const slots = columns.map(({ key, edges }) => element("td", { class: edges }, byColumn.has(key) && content(byColumn.get(key))));
  return element("tr", {}, heading, slots);
}

function topicBody(topic, own, layout, open) {
  const button = element("button", { type: "button" }, topic);
  const heading = row(element("th", { scope: "row", class: "name" }, button), own, layout, (slot) => tally(slot, layout));
  heading.className = "topic";
  const body = element("tbody");
  const show = (open) => {
    button.setAttribute("aria-expanded", open);
    while (heading.nextSibling) heading.nextSibling.remove();
    if (open) appendCases(body, [...Map.groupBy(own, (cell) => cell.case)], layout);
  };
  button.onclick = () => {
    unfolded.set(topic, button.getAttribute("aria-expanded") === "false");
    show(unfolded.get(topic));
    refreshControls();
  };
  body.append(heading);
  show(open);
  return body;
}

function appendCases(body, cases, layout) {
  const count = Math.ceil(SLOT_BUDGET / layout.columns.length);
  for (const [name, own] of cases.slice(0, count)) {
    const heading = element("th", { scope: "row", class: "name", title: own[0].rule }, name.slice(name.indexOf(".") + 1));
    body.append(row(heading, own, layout, (slot) => marks(slot, layout)));
  }
  if (cases.length <= count) return;
  const button = element("button", { type: "button" }, `${plural(cases.length - count, "more case")}`);
  const more = body.appendChild(element("tr", {}, element("td", { class: "name" }, button)));
  button.onclick = () => {
    const last = more.previousSibling;
    more.remove();
    appendCases(body, cases.slice(count), layout);
    last.nextSibling.querySelector(".mark").focus();
  };
}

function tally(slot, { dense }) {
  const unexpected = slot.filter((cell) => cell.unexpected).length;
  const passed = slot.filter((cell) => cell.outcome === "pass").length;
  const tone = unexpected ? "wrong" : passed === slot.length ? "pass" : "missing";
  const title = `${passed} of ${slot.length} passed, ${unexpected} unexpected`;
  const share = passed === slot.length ? "✓" : `${Math.floor((100 * passed) / slot.length)}%`;
  const text = dense ? (unexpected ? `${unexpected}✕` : share) : unexpected ? `${unexpected} unexpected` : `${passed}/${slot.length}`;
  return element("span", { class: `tally ${tone}`, title }, text);
}

function marks(slot, { dense }) {
  const groups = [...Map.groupBy(slot, (cell) => cell.label)];
  return element("div", { class: "marks" }, groups.map(([label, same]) => {
    const [first] = same;
    const variants = same.map((cell) => `${cell.dtype} on ${cell.device}`).join(", ");
    const words = dense ? "" : groups.length > 1 ? `${same.length}` : label === "pass" ? "" : label;
    const link = mark(first, `${label}: ${first.subject}, ${first.case}, ${first.mode}, ${variants}`, words);
    link.tabIndex = -1;
    return link;
  }));
}

function refreshControls() {
  // The whole grid is one stop for the Tab key.
  if (!grid.querySelector(".mark[tabindex='0']")) grid.querySelector(".mark")?.setAttribute("tabindex", 0);
  find("#fold").textContent = grid.querySelector("[aria-expanded=false]") ? "Unfold all" : "Fold all";
}

grid.addEventListener("focusin", ({ target }) => {
  if (!target.matches(".mark")) return;
  grid.querySelector(".mark[tabindex='0']")?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
});

grid.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
  if (!step || event.altKey || !event.target.matches(".mark")) return;
  event.preventDefault();
  const slot = event.target.closest("td");
  const vertical = event.key === "ArrowUp" || event.key === "ArrowDown";
  const line = vertical
    ? [...grid.querySelectorAll(`td:nth-child(${slot.cellIndex + 1}) .mark:first-child`)]
    : [...slot.parentNode.querySelectorAll(".mark")];
  line[line.indexOf(vertical ? slot.querySelector(".mark") : event.target) + step]?.focus();
});

find("#fold").addEventListener("click", () => {
  const open = Boolean(grid.querySelector("[aria-expanded=false]"));
  for (const button of grid.querySelectorAll(`[aria-expanded=${!open}]`)) button.click();
});
