// The panel that shows everything about one cell.
const dialog = find("#cell");

const shellQuote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
const promise = (cell) => (cell.check === data.brokenPromise ? ["--use", cell.essential_to] : []);
const commandLine = (name, cell, ...options) => ["torchconform", name, cell.id, ...options, ...promise(cell)].map(shellQuote).join(" ");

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
  return JSON.parse(json || "[]").map(({ reason, location, in_control }) =>
    element("div", { class: "event" },
      element("span", { class: `badge ${in_control ? "torch_limit" : "wrong"}` }, in_control ? "PyTorch's" : "subject's"),
      " ", element("code", { class: "muted" }, location), element("pre", {}, reason)));
}

function compilerCounts(cell, breaks, recompiles) {
  const counts = ({ graphs, graph_breaks, recompiles }) =>
    `${plural(graphs, "graph")}, ${plural(graph_breaks, "graph break")}, ${plural(recompiles, "recompile")}`;
  const own = counts({ graphs: cell.graphs, graph_breaks: breaks.length, recompiles: recompiles.length });
  return [own, cell.plain && element("div", { class: "muted" }, `A plain tensor: ${counts(JSON.parse(cell.plain))}`)];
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
    Rule: cell.rule,
    Found: cell.message && element("pre", {}, cell.message),
    Stage: cell.stage,
    Hint: cell.hint,
    Note: cell.note,
    Known: cell.expected && (cell.reason || "Listed in the expectations file."),
    Flaky: cell.flaky && "It failed once, and not when it ran again.",
    Repro: command(cell.script || commandLine("repro", cell)),
    Bisect: !cell.script && !["pass", "not_run"].includes(cell.outcome) && bisectCommands(cell),
    Compiled: compilerCounts(cell, breaks, recompiles),
    Breaks: breaks.length && breaks,
    Recompiles: recompiles.length && recompiles,
    Traceback: cell.traceback && element("pre", { class: "trace" }, cell.traceback),
  };
  const share = element("button", { type: "button" }, "Copy link");
  share.onclick = () => copy(share, new URL(cellHash(cell), location).href);
  const close = element("button", { type: "button", autofocus: "" }, "Close");
  close.onclick = () => dialog.close();
  dialog.replaceChildren(element("article", {},
    element("header", {},
      element("span", { class: `badge ${cell.state}` }, `${data.symbols[cell.state]} ${cell.label}`),
      element("span", { class: "muted" }, seconds(cell)), share, close),
    element("h2", { id: "cell-id" }, cell.id),
    siblings(cell),
    element("dl", {}, Object.entries(facts).filter(([, value]) => value)
      .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])),
  ));
  if (dialog.open) dialog.querySelector("[aria-current]").focus();
  else dialog.showModal();
}

dialog.addEventListener("click", ({ target }) => {
  if (target === dialog) dialog.close();
});
