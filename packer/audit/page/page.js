const MOST_OPENED = 5;
const MOST_HIGHLIGHTS = 500; // in one sample
const search = document.getElementById("search");
const samples = [...document.querySelectorAll("#samples > details")];
let pattern = null;

// The page's own words inside a sample are not searched.
function textNodes(element) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) {
    if (!walker.currentNode.parentElement.closest(".gap")) nodes.push(walker.currentNode);
  }
  return nodes;
}

const textOf = element => textNodes(element).map(node => node.data).join("");
const searched = sample => [...sample.querySelectorAll("summary, pre")];
const texts = new Map(samples.map(sample => [sample, searched(sample).map(textOf)]));

// A match may run over several spans, so each text node gets a mark around its own part of it.
// No Range does that: the browser updates every Range at each change of the page, which takes seconds.
function highlight(element) {
  for (const mark of element.querySelectorAll("mark")) mark.replaceWith(...mark.childNodes);
  element.normalize();
  if (!pattern || element.closest("[hidden]") || element.matches("details:not([open]) > pre")) return;
  const matches = [...textOf(element).matchAll(pattern)].slice(0, MOST_HIGHLIGHTS);
  let offset = 0;
  for (const node of textNodes(element)) {
    const length = node.length;
    for (const match of matches.filter(it => it.index < offset + length && it.index + it[0].length > offset).reverse()) {
      node.splitText(Math.min(match.index + match[0].length - offset, length));
      const [text, mark] = [node.splitText(Math.max(match.index - offset, 0)), document.createElement("mark")];
      text.replaceWith(mark);
      mark.append(text);
    }
    offset += length;
  }
}

function filter() {
  const escaped = search.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  pattern = escaped ? new RegExp(escaped, "giu") : null;
  let count = 0;
  for (const sample of samples) {
    sample.hidden = pattern !== null && texts.get(sample).every(text => text.search(pattern) < 0);
    if (!sample.hidden) count += 1;
    sample.open = !sample.hidden && count <= (pattern ? MOST_OPENED : 1);
    searched(sample).forEach(highlight);
  }
  document.getElementById("matches").textContent = pattern ? `${count} of ${samples.length} match` : "";
}

// A link to a sample opens it, even if the search hid it.
function reveal(hash) {
  const sample = samples.find(sample => `#${sample.id}` === hash);
  if (!sample) return;
  if (sample.hidden) {
    search.value = "";
    filter();
  }
  sample.open = true;
  sample.querySelector("summary").focus({ preventScroll: true });
  sample.scrollIntoView();
}

search.addEventListener("input", filter);
for (const sample of samples) {
  sample.addEventListener("toggle", () => highlight(sample.querySelector("pre")));
}
document.getElementById("show-roles").addEventListener("change", event => {
  document.getElementById("samples").classList.toggle("with-roles", event.target.checked);
});
addEventListener("hashchange", () => reveal(location.hash));
// A second click on a link changes no hash.
addEventListener("click", event => event.target.closest("a")?.hash === location.hash && reveal(location.hash));
reveal(location.hash);
