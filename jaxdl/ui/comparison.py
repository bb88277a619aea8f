"""The table of a sweep: each run's figures, and the settings in which the runs differ."""

from collections.abc import Iterator, Mapping, Sequence

from jaxdl.stats.settings import Setting
from jaxdl.ui.columns import View, names_in
from jaxdl.ui.outline import leading

_IN_ROW = ("name", "seconds", "loss", "figures", "settings", "nonFinite")

Values = Mapping[str, Setting]  # by run; one to which the setting does not apply is left out


def comparison(outlines: Sequence[View]) -> View:
    """Each of its "settings" has a "name", the "layers" that it is an option of, and "values"."""
    runs = [outline for outline in outlines if "error" not in outline]
    settings = [
        {"name": name, "layers": [], "values": values}
        for name, values in (*_settings(runs), *_sizes(runs))
        if _differ(values)
    ]
    # An option that changes alike in many layers, as a dropout rate does, gets one column.
    merged: dict[str, View] = {}
    for path, option, values in _layer_options(runs):
        if _differ(values):
            new = {"name": f"{path}.{option}", "layers": [], "values": values}
            column = merged.setdefault(repr((option, values)), new)
            column["layers"].append(path)
            if others := len(column["layers"]) - 1:
                column["name"] = f"{column['layers'][0]}.{option} (+{others})"
    figures = names_in(run["figures"] for run in runs)
    return {
        "leading": leading(name for name in figures if name != "loss"),
        "rows": [{key: run[key] for key in _IN_ROW} for run in runs],
        "settings": [*settings, *merged.values()],
    }


def _differ(values: Values) -> bool:
    return len(set(values.values())) > 1


def _settings(runs: Sequence[View]) -> Iterator[tuple[str, Values]]:
    known = {run["name"]: run["settings"] for run in runs if run["settings"]}
    for name in sorted(names_in(known.values()), key=lambda n: not n.startswith("learning_rate")):
        # A strategy's options would only repeat that the strategies differ.
        among = [run for run in known if name in known[run] or not name.startswith("strategy.")]
        yield name, {run: known[run].get(name) for run in among}


def _sizes(runs: Sequence[View]) -> Iterator[tuple[str, Values]]:
    layers = {run["name"]: [n for n in run["nodes"] if n["layer"] != "input"] for run in runs}
    yield "layers", {name: len(nodes) for name, nodes in layers.items() if nodes}
    yield "parameters", {run["name"]: run["parameters"] for run in runs if run["parameters"]}


def _layer_options(runs: Sequence[View]) -> Iterator[tuple[str, str, Values]]:
    """Among the runs that have a layer at that path."""
    by_path: dict[str, dict[str, View]] = {}
    for run in runs:
        for node in run["nodes"]:
            options = {"layer": node["layer"], "frozen": node.get("frozen")}
            by_path.setdefault(node["path"], {})[run["name"]] = options | node.get("options", {})
    for path, options in by_path.items():
        for option in names_in(options.values()):
            texts = {run: own.get(option) for run, own in options.items()}
            yield path, option, {run: v if v is None else str(v) for run, v in texts.items()}
