// The run's cells, and which of them a set of filters selects.
const data = JSON.parse(find("#data").textContent);

class Cell {
  constructor(position) {
    this.position = position;
    this.id = [this.subject, this.case, this.dtype, this.device, this.mode].join("/");
    this.failed = data.failures.includes(this.outcome);
    this.unexpected = this.failed !== this.expected;
    this.state = this.flaky ? "flaky" : this.outcome;
    this.label = !this.expected ? this.state : this.failed ? `known ${this.state}` : `stale: ${this.state}`;
  }
}
for (const [name, { values, codes }] of Object.entries(data.columns)) {
  Object.defineProperty(Cell.prototype, name, { get() { return values[codes[this.position]]; } });
}
const cells = Array.from({ length: data.count }, (_, position) => new Cell(position));

const SEARCHED = ["outcome", "rule", "message", "title", "cause", "hint", "note", "reason", "refused_op", "graph_breaks", "recompiles"];
const OUTCOME_GROUPS = new Map([["unexpected", "unexpected"], ["failing", "failed"], ["flaky", "flaky"]]);

function mentions(word) {
  // Each distinct text is searched once, however many cells share it.
  const columns = SEARCHED.map((name) => data.columns[name])
    .map(({ values, codes }) => ({ codes, hits: values.map((text) => text.toLowerCase().includes(word)) }))
    .filter(({ hits }) => hits.includes(true));
  return (cell) => cell.id.toLowerCase().includes(word) || columns.some(({ codes, hits }) => hits[codes[cell.position]]);
}

function select(filters) {
  const tests = [...filters].flatMap(([name, value]) => {
    if (name === "q") return value.toLowerCase().split(/\s+/).filter(Boolean).map(mentions);
    if (name === "outcome" && OUTCOME_GROUPS.has(value)) return (cell) => cell[OUTCOME_GROUPS.get(value)];
    return (cell) => cell[name] === value;
  });
  return cells.filter((cell) => tests.every((test) => test(cell)));
}

// Strings among the children become text nodes, so nothing from a run is ever parsed as HTML.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

const cellHash = (cell) => `#${new URLSearchParams({ cell: cell.id })}`.replaceAll("%2F", "/");
const seconds = (cell) => `${cell.seconds.toFixed(2)} s`;

function mark(cell, description, words) {
  const classes = `mark ${cell.state}${cell.unexpected ? " loud" : ""}${cell.expected ? " known" : ""}`;
  const attributes = { class: classes, href: cellHash(cell), title: description, "aria-label": description };
  return element("a", attributes, data.symbols[cell.state], words && element("span", { class: "word" }, ` ${words}`));
}
