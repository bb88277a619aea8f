// The address says what is shown, so that it can be reloaded, bookmarked and passed on.

const IN_ADDRESS = ["page", "run", "layer", "figure", "sort", "order", "filter"];

// Each of these or null, and `ticked`: the names of the compared runs, or null for the default.
let place = {};

function askedPlace() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const ticked = asked.has("ticked") ? asked.getAll("ticked").filter(Boolean) : null;
  return { ...Object.fromEntries(IN_ADDRESS.map((name) => [name, asked.get(name)])), ticked };
}

function linkTo(changes, from = place) {
  const { ticked, ...fields } = { ...from, ...changes };
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null));
  for (const name of ticked?.length === 0 ? [""] : (ticked ?? [])) query.append("ticked", name);
  return `#${query}`;
}

// From the address as it is now, which may be ahead of the page that is drawn.
function goTo(changes, { replace = false } = {}) {
  const asked = askedPlace();
  const link = linkTo(changes, { ...asked, page: asked.page ?? place.page, run: asked.run ?? place.run });
  if (replace) location.replace(link);
  else location.hash = link;
}
