// The panel that shows everything about one cell.
const dialog = find("#cell");

const shellQuote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
const commandLine = (name, cell, ...options) =>
  ["torchconform", name, cell.id, ...options, ...JSON.parse(cell.options || "[]")].map(shellQuote).join(" ");
// The id cannot rebuild a cell that `explore` made, nor one of a notebook's subjects.
const hasCommands = (cell) => !cell.script && !cell.subject.startsWith(data.unimportable);
const repro = (cell) => (hasCommands(cell) ? command(commandLine("repro", cell)) : cell.script && command(cell.script));
const badge = (cell) => element("span", { class: `badge ${cell.state}${cell.expected && cell.failed ? " known" : ""}` }, `${data.symbols[cell.state]} ${cell.label}`);
const owner = ({ in_control }) => element("span", { class: `badge ${in_control ? "torch_limit" : "wrong"}` }, in_control ? "PyTorch's" : "subject's");

function factList(facts) {
  const given = Object.entries(facts).filter(([, value]) => value);
  return element("dl", {}, given.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function diagnosis(cell) {
  return {
    Rule: cell.rule,
    Found: cell.message && element("pre", {}, cell.message),
    Stage: cell.first_stage,
    Hint: cell.hint,
    Note: cell.note,
    Known: cell.expected && (cell.reason || "Listed in the expectations file."),
  };
}

function command(text) {
  return element("div", { class: "command" }, element("code", {}, text), element("button", { type: "button", class: "copy" }, "Copy"));
}

// One run knows the bad version. The good one is the reader's to give, and is kept from cell to cell.
const goodVersion = element("input", { placeholder: "such as 2.12.0", spellcheck: false });

function bisectCommands(cell) {
  const builds = command("");
  goodVersion.oninput = () => {
    const good = goodVersion.value.trim().split("+")[0] || "GOOD_VERSION";
    const nightly = `${good} ${data.torch}`.includes(".dev") ? ["--nightly"] : [];
    builds.firstChild.textContent = commandLine("bisect", cell, "--good", good, "--bad", data.torch || "BAD_VERSION", ...nightly);
  };
  goodVersion.oninput();
  const stages = cell.mode !== "eager" && command(commandLine("bisect", cell, "--stages"));
  return [stages, builds, element("label", {}, "Last good torch version ", goodVersion)];
}

function events(json) {
  return JSON.parse(json || "[]").map((event) =>
    element("div", { class: "event" }, owner(event), " ", element("code", { class: "muted" }, event.location),
      event.control && element("span", { class: "muted" }, `, as with ${event.control}`), element("pre", {}, event.reason)));
}

function compilerCounts(cell, breaks, recompiles) {
  const counts = ({ graphs, graph_breaks, recompiles }) =>
    `${plural(graphs, "graph")}, ${plural(graph_breaks, "graph break")}, ${plural(recompiles, "recompile")}`;
  const own = counts({ graphs: cell.graphs, graph_breaks: breaks.length, recompiles: recompiles.length });
  return [cell.graphs ? `In all: ${own}` : own, cell.plain && element("div", { class: "muted" }, `A plain tensor: ${counts(JSON.parse(cell.plain))}`)];
}

function siblings(cell) {
  const family = cells.filter((other) => other.subject === cell.subject && other.case === cell.case);
  const modes = data.choices.mode.filter((mode) => family.some((other) => other.mode === mode));
  const link = (other) => {
    const node = mark(other, `${other.label}: ${other.id}`, other.label);
    if (other === cell) node.setAttribute("aria-current", true);
    return node;
  };
  const rows = [...Map.groupBy(family, (other) => `${other.dtype}, ${other.device}`)].map(([variant, own]) =>
    element("tr", {}, element("th", { scope: "row" }, variant),
      modes.map((mode) => element("td", {}, own.filter((other) => other.mode === mode).map(link)))));
  const head = element("tr", {}, element("td"), modes.map((mode) => element("th", { scope: "col" }, mode)));
  return element("div", { class: "scroll" }, element("table", {}, head, rows));
}

function showCell(cell) {
  const [breaks, recompiles] = [events(cell.graph_breaks), events(cell.recompiles)];
  const facts = {
    ...diagnosis(cell),
    Flaky: cell.flaky && "It failed once, and not when it ran again.",
    Repro: repro(cell),
    Debug: hasCommands(cell) && cell.failed && command(commandLine("debug", cell)),
    Bisect: hasCommands(cell) && !["pass", "not_run"].includes(cell.outcome) && bisectCommands(cell),
    Compiled: compilerCounts(cell, breaks, recompiles),
    Breaks: breaks.length && breaks,
    Recompiles: recompiles.length && recompiles,
    Printed: cell.output.trim() && element("pre", { class: "trace" }, cell.output),
    Traceback: cell.traceback && element("pre", { class: "trace" }, cell.traceback),
  };
  const share = element("button", { type: "button" }, "Copy link");
  share.onclick = () => copy(share, new URL(cellHash(cell), location).href);
  const close = element("button", { type: "button", autofocus: "" }, "Close");
  close.onclick = () => dialog.close();
  dialog.replaceChildren(element("article", {},
    element("header", {},
      badge(cell),
      element("span", { class: "muted" }, seconds(cell)), share, close),
    element("h2", { id: "cell-id" }, cell.id),
    siblings(cell),
    factList(facts),
  ));
  if (dialog.open) dialog.querySelector("[aria-current]").focus();
  else dialog.showModal();
}

// Selecting text from the panel to past its edge also ends in a click on the backdrop.
let pressed;
dialog.addEventListener("pointerdown", ({ target }) => (pressed = target));
dialog.addEventListener("click", ({ target }) => {
  if (target === dialog && pressed === dialog) dialog.close();
});
