// The search box of a diff or a history. Its words live in the address, so that Back and a reload keep them.
const entries = [...document.querySelectorAll(".entry")].map((entry) => [entry, entry.textContent.toLowerCase()]);
const search = find("#search");

function applySearch() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [entry, text] of entries) entry.hidden = !words.every((word) => text.includes(word));
  for (const section of document.querySelectorAll("section:has(.entry)")) {
    section.hidden = !section.querySelector(".entry:not([hidden])");
  }
  const shown = entries.filter(([entry]) => !entry.hidden).length;
  find("#count").textContent = words.length ? `${shown} of ${plural(entries.length, "change")}` : "";
}

function readAddress() {
  search.value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
  applySearch();
}

if (search) {
  search.addEventListener("input", () => {
    applySearch();
    history.replaceState(null, "", `#${search.value && new URLSearchParams({ q: search.value })}`);
  });
  window.addEventListener("hashchange", readAddress);
  readAddress();
}
