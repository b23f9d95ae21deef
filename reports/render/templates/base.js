const find = (selector) => document.querySelector(selector);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

async function copy(button, text) {
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard.
    prompt("Copy this:", text);
  }
  find("#announcer").textContent = button.textContent;
  setTimeout(() => (button.textContent = label), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target, target.previousElementSibling.textContent);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select") && find("#search")) {
    event.preventDefault();
    find("#search").select();
  }
});

// A link to a section leaves the address, which holds the search and the filters, as it is.
document.addEventListener("click", (event) => {
  const link = event.target.closest("nav a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const section = find(link.hash);
  section.tabIndex = -1;
  section.focus();
  section.scrollIntoView();
});
