// The comparison page: a table of all runs, and the curves of those that are ticked.

const TICKED_AT_FIRST = PALETTE.length;

async function comparePage(_, entries) {
  const { rows, settings, leading } = await source.comparison();
  const figuresOf = new Map(rows.map((row) => [row.name, row]));
  const ticked = tickedNames(entries);
  const runs = await Promise.all(entries.map(async (entry) => {
    const run = { figures: Object.create(null), ...figuresOf.get(entry.name), ...entry, isTicked: ticked.includes(entry.name) };
    if (!run.isTicked || run.error) return run;
    return source.run(entry).then((view) => ({ ...run, view }), (error) => {
      if (!error.isOfTheRun) throw error;
      return { ...run, status: "unreadable", error: error.message };
    });
  }));
  const drawn = runs.filter(({ view }) => view);
  assignColours(drawn);
  const figures = unique(runs.flatMap((run) => Object.keys(run.figures)));
  const evaluated = figures.filter((name) => name !== "loss");
  const ranked = unique([leading.find(isLoss), shownFigure(evaluated, leading)]).filter(Boolean);
  const columns = tableColumns(runs, ranked.length ? ranked : figures, settings);
  const missing = ticked.filter((name) => !entries.some((entry) => entry.name === name));
  return [
    runsCard(runs, columns, settings, caption(missing.length > 0 && `There is no run named ${missing.map((name) => `“${name}”`).join(", ")}.`)),
    drawn.length ? comparisonCharts(drawn, evaluated, leading) : note("Tick runs to see their curves."),
  ];
}

function tickedNames(entries) {
  const begun = ({ started, updated }) => started || updated || 0;
  const newest = entries.filter(({ error }) => !error).sort((a, b) => begun(b) - begun(a));
  return askedPlace().ticked ?? newest.slice(0, TICKED_AT_FIRST).map(({ name }) => name);
}

const colourNumbers = new Map();

// A run keeps its colour for as long as it is ticked, and no other has it meanwhile.
function assignColours(runs) {
  for (const name of colourNumbers.keys()) if (!runs.some((run) => run.name === name)) colourNumbers.delete(name);
  for (const run of runs) {
    const taken = new Set(colourNumbers.values());
    if (!colourNumbers.has(run.name)) colourNumbers.set(run.name, runs.findIndex((_, n) => !taken.has(n)));
    run.color = colour(colourNumbers.get(run.name));
  }
}

// A column has a `key` for the address, a `title`, and each run's `value` to sort by. It may have a
// `cell` to show in the value's place, a `hint`, and be `descending` at the first click.
function tableColumns(runs, figures, settings) {
  const findings = ({ view }) => view && (unique(view.findings.map(({ kind }) => spaced(kind))).join(", ") || "none");
  const loss = ({ loss }) => loss && html("span", { title: loss.of }, loss.text, !loss.of.startsWith("mean") && html("small", {}, "batch"));
  return [
    { key: "run", title: "run", value: ({ name }) => name, cell: nameCell },
    { key: "status", title: "status", value: ({ status }) => status, cell: statusBadge },
    { key: "step", title: "step", value: ({ step }) => step, cell: ({ step }) => whole(step) },
    ...figures.flatMap((figure) => figureColumns(runs, figure)),
    ...settings.map(({ name, layers, values }) =>
      ({ key: `setting ${name}`, title: name, hint: layers.join(", "), isSetting: true, value: (run) => values[run.name] })),
    { key: "loss", title: "training loss", value: ({ loss }) => loss?.value, cell: loss },
    { key: "time", title: "time", value: ({ seconds }) => seconds, cell: ({ seconds }) => duration(seconds) },
    { key: "findings", title: "findings, if ticked", value: findings },
  ];
}

// Of a figure of the user's own it is not known which extreme is the best, so both are shown.
function figureColumns(runs, figure) {
  const { best } = runs.find((run) => run.figures[figure]).figures[figure];
  return [...(best ? [best] : ["lowest", "highest"]), "last"].map((which) => {
    const title = `${which === best ? "best" : which} ${figure}`;
    const descending = which === "highest" || (which === "last" && best === "highest");
    const value = (run) => run.figures[figure]?.[which]?.[0];
    const winner = which === best && (descending ? highest : lowest)(runs.map(value).filter((each) => each != null));
    const cell = (run) => {
      const [found, step] = run.figures[figure]?.[which] ?? [];
      if (step == null) return null;
      const text = html(found === winner ? "b" : "span", {}, number(found) ?? "not finite");
      return [text, which !== "last" && html("small", { title: "the step" }, `at ${whole(step)}`)];
    };
    return { key: title, title, value, cell, descending, isFigure: true };
  });
}

function nameCell({ name, isTicked, color, error }) {
  const onchange = ({ target }) => {
    const others = tickedNames(entries).filter((each) => each !== name);
    goTo({ ticked: target.checked ? [...others, name] : others });
  };
  const style = color && `accent-color:${color}`;
  return [
    html("input", { type: "checkbox", checked: isTicked, disabled: Boolean(error) && !isTicked, "aria-label": name, onchange, style }),
    html("a", { href: linkTo({ page: "overview", run: name, layer: null }), title: name }, name),
  ];
}

// Runs without a value come last either way. Layers' options are text, but may be numbers.
function sortedRuns(runs, column, isDescending) {
  const compare = (a, b) => parseFloat(a) - parseFloat(b) || String(a).localeCompare(String(b), "en", { numeric: true });
  const known = runs.filter((run) => column.value(run) != null);
  known.sort((a, b) => compare(column.value(a), column.value(b)) * (isDescending ? -1 : 1));
  return [...known, ...runs.filter((run) => column.value(run) == null)];
}

// Numbers are compared by value, unless they have more digits than a float holds.
const isSameValue = (word, wanted) => word === wanted || (word !== "" && !/^-?\d{16,}$/.test(word) && Number(word) === Number(wanted));

// Each word is `name=value`, or a part of a run's name, of its status or of a value in its row.
function filteredRuns(runs, settings, query) {
  const inRow = (run) => [
    ["run", run.name],
    ["status", run.status],
    ...settings.filter(({ values }) => run.name in values).map(({ name, values }) => [name.replace(/ \(\+\d+\)$/, ""), values[run.name]]),
  ];
  const fields = (run) => [...inRow(run), ...Object.entries(run.settings ?? {})].map(([name, value]) => [name.toLowerCase(), value ?? "None"]);
  const names = new Set(runs.flatMap(fields).map(([name]) => name));
  const has = (run, word) => {
    const [, key, wanted] = word.match(/^(.+?)=(.*)$/) ?? [];
    if (!key) return hasWords(`${inRow(run).map(([, value]) => value).join(" ")} ${run.nonFinite ? "non_finite non-finite" : ""}`, word);
    const isNamed = (name) => (names.has(key) ? name === key : name.endsWith(key));
    const isMet = ([name, value]) => isNamed(name) && (!wanted || wordsOf(value).some((each) => isSameValue(each, wanted)));
    return fields(run).some(isMet) || run.name.toLowerCase().split(/[/,]/).includes(word); // a folder such as "lr=0.1"
  };
  return runs.filter((run) => wordsOf(query).every((word) => has(run, word)));
}

function runsCard(runs, columns, settings, remark) {
  const sorter = columns.find(({ key }) => key === place.sort) ?? columns.find(({ isFigure }) => isFigure) ?? columns[0];
  const isDescending = sorter.key === place.sort ? place.order === "descending" : Boolean(sorter.descending);
  const listed = sortedRuns(filteredRuns(runs, settings, place.filter ?? ""), sorter, isDescending);
  const heading = (column) => {
    const next = column === sorter ? !isDescending : column.descending;
    const onclick = () => goTo({ sort: column.key, order: next ? "descending" : null });
    const attributes = { "aria-sort": column === sorter && (isDescending ? "descending" : "ascending"), title: column.hint || null };
    return html("th", { ...attributes, class: column.isSetting && "setting", "data-key": column.key }, html("button", { onclick }, column.title));
  };
  const cell = (run, column) => {
    const content = column.cell ? column.cell(run) : column.value(run)?.toString();
    return html("td", { class: column.isSetting && "setting", "data-key": column.key }, content ?? "–");
  };
  const row = (run) => html(
    "tr",
    { "data-key": run.name },
    columns.slice(0, run.error ? 2 : undefined).map((column) => cell(run, column)),
    run.error && html("td", { class: "problem", colspan: columns.length - 2 }, run.error),
  );
  const readable = listed.filter(({ error }) => !error).map(({ name }) => name);
  const tools = html(
    "div",
    { class: "tools" },
    searchBox("Filter by name or setting=value", place.filter, { oninput: ({ target }) => goTo({ filter: target.value || null }, { replace: true }) }),
    "Tick",
    readable.length > TICKED_AT_FIRST && button(`the top ${TICKED_AT_FIRST}`, () => goTo({ ticked: readable.slice(0, TICKED_AT_FIRST) })),
    button("all", () => goTo({ ticked: readable })),
    button("none", () => goTo({ ticked: [] })),
  );
  const table = html("table", {}, html("thead", {}, html("tr", {}, columns.map(heading))), html("tbody", {}, listed.map(row)));
  const count = `${runs.filter(({ isTicked }) => isTicked).length} of ${runs.length} ticked${place.filter ? `, ${listed.length} listed` : ""}`;
  return card("Runs", count, tools, html("div", { class: "runs" }, table), remark);
}

function comparisonCharts(runs, figures, leading) {
  const each = (seriesOfView) => runs.map(({ view, name, color }) => ({ ...seriesOfView(view), name, color }));
  const overSteps = (values) => each((view) => ({ x: view.steps, y: values(view) }));
  const evaluated = (figure) => each((view) => evaluationSeries(view, figure));
  const [lossFigure, figure] = [leading.find(isLoss), shownFigure(figures, leading)];
  const broken = runs.some(({ view }) => view.brokeAt != null) && "A dotted line is a run's first NaN or infinity.";
  return grid(
    lineChart("Loss", each((view) => ({ ...lossSeries(view), brokeAt: view.brokeAt })), { hint: "of training batches", caption: broken }),
    lossFigure && lossFigure !== figure && lineChart("Evaluated loss", evaluated(lossFigure), { hint: lossFigure }),
    lineChart("Validation", evaluated(figure), { picker: figurePicker(figures, figure) }),
    lineChart("Update ratio", overSteps(medianRatios), { ...RATIO_OPTIONS, hint: "median of the weights" }),
    lineChart("Learning rate", overSteps((view) => Object.values(view.rates)[0]), { hint: "first group", log: true }),
    throughputChart(runs.map(({ view, name, color }) => [view, name, color])),
    lineChart("Message size", each((view) => view.sent), { ...IN_BYTES, hint: "bytes per device and step", log: true }),
  );
}

function medianRatios(view) {
  const columns = view.layers.flatMap((layer) => layer.weights).map((path) => view.ratios[path]).filter(Boolean);
  return view.steps.map((_, n) => {
    const values = columns.map((column) => column[n]).filter((value) => value != null).sort((a, b) => a - b);
    return values[values.length >> 1];
  });
}
