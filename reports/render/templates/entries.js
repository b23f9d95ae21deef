// The lists of findings, refusals and the like. An entry speaks only of those of its cells that the filters select.
const distinct = (values) => [...new Set(values)];
const firstOfEach = (own, key) => [...Map.groupBy(own, key).values()].map(([first]) => first);
const cellLink = (cell, text = cell.id) => element("a", { href: cellHash(cell) }, text);
const strong = (value) => element("strong", {}, `${value}`);
const opOf = (cell) => cell.case.replace(/^opinfo\.op-|.*/s, "");

function listing(values, limit) {
  const names = distinct(values);
  return names.slice(0, limit).join(", ") + (names.length > limit ? ` and ${names.length - limit} more` : "");
}

function heading(lead, title, where, aside) {
  return [
    element("span", { class: "lead" }, lead),
    element("span", { class: "what" }, title && element("span", { class: "title" }, title), element("span", { class: "where" }, where)),
    element("span", { class: "aside" }, aside),
  ];
}

// `facts` is called when the entry is first opened.
function folded(summary, facts) {
  const entry = element("details", { class: "entry" }, element("summary", {}, summary));
  entry.fill = () => entry.children.length > 1 || entry.append(factList(facts()));
  entry.addEventListener("toggle", entry.fill);
  entry.firstChild.addEventListener("click", entry.fill);
  return entry;
}

const subjectsAndCases = (own, limit) => [strong(listing(own.map((cell) => cell.subject), 3)), " ", listing(own.map((cell) => cell.case), limit)];
const caseLinks = (own) => element("div", { class: "links" }, firstOfEach(own, (cell) => cell.case).map((cell) => cellLink(cell, cell.case)));

function causeEntry(own) {
  const [cell] = own;
  if (!cell.failed && (cell.expected || cell.flaky)) {
    const title = cell.flaky ? "Failed once, and not when it ran again" : "Stale expectation: listed as a known failure, but it did not fail";
    return element("div", { class: "entry line" }, heading(badge(cell), title, [cellLink(cell), " ", cell.reason], ""));
  }
  const aside = `${plural(own.length, "cell")} · ${cell.stage ? `from ${cell.stage}` : `in ${listing(own.map(({ mode }) => mode), 4)}`}`;
  return folded(heading(badge(cell), cell.title || cell.case, subjectsAndCases(own, 4), aside), () => ({
    ...diagnosis(cell),
    Cases: caseLinks(own),
    Repro: repro(cell),
  }));
}

function opEntry([cell]) {
  const need = cell.refused_op && [cell.outcome === "pass" ? "some samples need " : "needs ", strong(cell.refused_op), " · "];
  const what = [cellLink(cell, opOf(cell)), " ", cell.refused_op ? "" : cell.title];
  return element("div", { class: "entry line" }, heading(badge(cell), "", what, [...(need || []), `${cell.subject}, ${cell.mode}, ${cell.dtype}`]));
}

function handlerEntry(own) {
  const [uses, ops] = [own.map((cell) => cell.essential_to), own.map(opOf)].map((names) => distinct(names).filter(Boolean));
  const counts = [plural(uses.length, "use"), data.groups.ops.length && plural(ops.length, "op"), plural(own.length, "cell")];
  const blocked = uses.length + ops.length ? [...uses, ...ops] : own.map((cell) => cell.case);
  const lead = element("span", { class: "badge unsupported" }, `${data.symbols.unsupported} unsupported`);
  const where = [strong(own[0].subject), " ", listing(blocked, 6)];
  return folded(heading(lead, own[0].refused_op, where, counts.filter(Boolean).join(" · ")), () => ({ Cases: caseLinks(own) }));
}

// `places` says which of each cell's events this entry is about.
function eventEntry(kind, own, places) {
  const eventOf = (cell) => JSON.parse(cell[kind])[places.get(cell.position)];
  const counts = (cell) => [JSON.parse(cell[kind]).length, cell.plain ? JSON.parse(cell.plain)[kind] : "not measured"];
  const [ours, plain] = counts(own[0]);
  const aside = [`${plural(own.length, "cell")} · subject `, strong(ours), ", plain ", strong(plain)];
  const event = eventOf(own[0]);
  return folded(heading(owner(event), event.reason.trim().split("\n")[0], subjectsAndCases(own, 3), aside), () => {
    const head = ["Worst cell of each case", "At", "Subject", "Plain tensor"];
    const rows = firstOfEach(own, (cell) => `${cell.subject}/${cell.case}/${eventOf(cell).location}`).map((cell) =>
      [cellLink(cell), element("code", {}, eventOf(cell).location), ...counts(cell).map(String)]);
    const row = (tag) => (parts) => element("tr", {}, parts.map((part, index) => element(tag, { class: index < 2 ? "text" : "" }, part)));
    return {
      [kind === "recompiles" ? "Guard" : "Reason"]: element("pre", {}, event.reason),
      Control: event.in_control && `In these cells ${listing(own.map((cell) => eventOf(cell).control || "a control"), 3)} has it too.`,
      Counts: element("div", { class: "scroll" }, element("table", {}, row("th")(head), rows.map(row("td")))),
    };
  });
}

function drawList(list, selected, size = Number(list.dataset.size)) {
  const { kind, nothing } = list.dataset;
  const isEvent = kind === "recompiles" || kind === "graph_breaks";
  const position = (member) => (isEvent ? member[0] : member);
  const matching = data.groups[kind].filter((group) => group.some((member) => selected[position(member)]));
  const entries = matching.slice(0, size).map((group) => {
    const own = group.map(position).filter((each) => selected[each]).map((each) => cells[each]);
    return isEvent ? eventEntry(kind, own, new Map(group)) : ({ ops: opEntry, handlers: handlerEntry }[kind] ?? causeEntry)(own);
  });
  list.replaceChildren(...entries);
  if (kind === "findings" && entries[0]?.fill && cells[matching[0][0]].unexpected) {
    entries[0].fill();
    entries[0].open = true;
  }
  if (!entries.length) list.append(element("p", { class: "empty" }, data.groups[kind].length ? "None matches the filters." : nothing));
  if (matching.length <= size) return;
  const more = list.appendChild(element("button", { type: "button", class: "more" }, `Show more (${(matching.length - size).toLocaleString("en")} left)`));
  more.onclick = () => {
    drawList(list, selected, size + 200);
    list.children[size].querySelector("summary, a").focus();
  };
}
