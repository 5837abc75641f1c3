const form = document.getElementById("filters");
const runs = [...document.querySelectorAll(".run")];
const texts = new Map();

function textOf(run) {
  if (!texts.has(run)) texts.set(run, run.textContent.toLowerCase());
  return texts.get(run);
}

function filter() {
  const { text, ...chosen } = Object.fromEntries(new FormData(form));
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (run, [name, value]) => !value || run.dataset[name].split(" ").includes(value);
  for (const run of runs) {
    const fits = Object.entries(chosen).every((choice) => has(run, choice));
    run.hidden = !(fits && words.every((word) => textOf(run).includes(word)));
  }
  const shown = runs.filter((run) => !run.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${runs.length} shown`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(filter));
document.addEventListener("click", ({ target }) => {
  const shortcut = target.closest("[data-filter]");
  if (shortcut) {
    form.reset();
    form.elements[shortcut.dataset.filter].value = shortcut.dataset.value;
    filter();
    document.getElementById("runs").scrollIntoView();
  } else if (target.matches(".jump")) {
    target.closest(".run").querySelector(".first")?.scrollIntoView({ block: "center" });
  }
});
filter();
