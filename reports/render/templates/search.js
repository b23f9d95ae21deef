// The search box of a diff or a history.
const entries = [...document.querySelectorAll(".entry")].map((entry) => [entry, entry.textContent.toLowerCase()]);

find("#search")?.addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [entry, text] of entries) entry.hidden = !words.every((word) => text.includes(word));
  for (const section of document.querySelectorAll("section:has(.entry)")) {
    section.hidden = !section.querySelector(".entry:not([hidden])");
  }
  const shown = entries.filter(([entry]) => !entry.hidden).length;
  find("#count").textContent = words.length ? `${shown} of ${plural(entries.length, "change")}` : "";
});
