// Sorting a page's main table by a column. The choice is in the URL.

const headings = [...document.querySelectorAll("#variants th")], body = document.querySelector("#variants tbody"), rows = [...body.rows];

function sortAsNamed() {
  const sort = new URLSearchParams(location.hash.slice(2)).get("sort") || "", sign = sort.startsWith("-") ? -1 : 1;
  const column = headings.findIndex(heading => heading.dataset.key === sort.replace("-", ""));
  const value = row => column > 0 ? parseFloat(row.cells[column].dataset.value) : rows.indexOf(row);
  body.append(...[...rows].sort((a, b) => isNaN(value(a)) - isNaN(value(b)) || sign * (value(a) - value(b))));
  headings.forEach((heading, at) => heading.ariaSort = at !== column ? null : sign > 0 ? "ascending" : "descending");
}

for (const heading of headings.filter(each => each.dataset.key)) {
  heading.querySelector("button").onclick = () => {
    history.replaceState(null, "", `#?sort=${heading.ariaSort === "ascending" ? "-" : ""}${heading.dataset.key}`);
    sortAsNamed();
  };
}
addEventListener("hashchange", sortAsNamed);
sortAsNamed();
