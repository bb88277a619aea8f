"""What the dashboard shows of short, broken, large and foreign runs. They share one page."""

import types

import pytest

from experiments.benchmarks.dashboard import serving, wait_until_drawn
from jaxdl import cli, stats
from tests.ui import recorded
from tests.ui.browsing import axis, card, chart, expect, go_to, lines, tile, visit
from tests.ui.runs import open_run, summary

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory, shared_page):
    folder = tmp_path_factory.mktemp("runs")
    with serving(folder) as dashboard:
        yield types.SimpleNamespace(folder=folder, dashboard=dashboard)
        shared_page.close()


@pytest.fixture
def page(shared_page):
    return shared_page


@pytest.fixture
def show(site, page):
    """Records a run, opens a page of it, and gives what the recording returned."""

    def show(record, name="overview", **place):
        result = record(site.folder / record.__name__)
        visit(page, site.dashboard, name, run=record.__name__, **place)
        return result

    return show


def drawn(values):
    return {step: value for step, value in values.items() if value is not None}


def test_a_run_that_explodes_before_its_first_report(show, page):
    step = show(recorded.exploded)
    assert list(drawn(lines(page, "Loss")["training batch"])) == list(range(1, step))
    assert axis(page, "Loss")["type"] == "log"
    assert tile(page, "step").inner_text() == str(step)
    page.click(".findings .grave a")
    wait_until_drawn(page, "model")
    assert lines(page, "Learning rate") == {"all": dict.fromkeys(range(1, step + 1), 1e4)}
    assert len(drawn(lines(page, "Gradients")["kernel"])) >= 2
    assert page.locator(".heatmaplayer image").count() == 7
    assert page.locator(".note").count() == 0


def test_the_curve_goes_to_the_step_where_a_run_broke(show, page):
    show(recorded.broken_at_94)
    losses = lines(page, "Loss")["training batch"]
    assert (list(losses)[-5:], max(drawn(losses))) == ([90, 91, 92, 93, 94], 93)
    assert axis(page, "Loss", "xaxis")["range"][1] >= 94
    expect(card(page, "Loss")).to_contain_text("step 94, the first with a NaN")
    assert [tile(page, name).inner_text() for name in ("step", "loss")] == ["94", "nan"]


def test_a_run_ends_on_its_last_step_with_the_historys_loss_and_every_evaluation(show, page):
    history, tested = show(recorded.twelve_epochs)
    shown = [tile(page, name).inner_text() for name in ("step", "loss", "examples")]
    assert shown == ["96", f"{history['loss'][-1]:.4g}", "12,000"]
    expect(tile(page, "loss", "small")).to_have_text("mean of steps 89\N{EN DASH}96")
    curves = lines(page, "Loss")
    assert list(curves) == ["training batch", "epoch mean", "validation", "test_loss"]
    expected = {step: figures["loss"] for step, figures in tested.items()}
    assert list(expected) == [20, 40, 60, 80]
    assert curves["test_loss"] == pytest.approx(expected, rel=1e-4)
    assert max(lines(page, "Gradients")["head/kernel"]) == 96


def test_training_recipes_are_shown_for_what_they_are(show, page):
    history = show(recorded.recipes)
    assert "accuracy" not in page.get_by_label("Figure").locator("option").all_inner_texts()
    means = dict(zip(history["step"], history["accuracy"], strict=True))
    assert lines(page, "Validation")["training, mean of 25 steps"] == pytest.approx(means, rel=1e-4)
    expect(card(page, "Validation")).to_contain_text("averaged weights")
    expect(card(page, "Activations")).to_contain_text("first of 2 micro-batches")
    expect(page.locator(".findings")).to_contain_text("that step updated nothing")
    assert tile(page, "step").inner_text() == "100"
    assert lines(page, "scalar: skipped")["mean of 25 steps"] == {25: 0, 50: 0.04, 75: 0, 100: 0}
    rates = lines(page, "Learning rate")["all"]
    assert [rates[step] for step in (50, 60, 80)] == [0.1, 0.05, 0.025]


def test_a_dead_layers_charts_show_their_zeros_and_say_why(show, page):
    show(recorded.dead, "model")
    for title in ("Gradients", "Update ratio"):
        assert axis(page, title)["type"] == "linear"
        assert set(lines(page, title)["kernel"].values()) == {0}
        expect(card(page, title)).to_contain_text("Exactly 0 throughout")


def test_an_explosion_leaves_the_history_readable_and_the_labels_whole(show, page):
    def explosion(folder):
        with open_run(folder) as store:
            for step, size in enumerate([1, 1, 2, 1, 1, 1e9, 1e32], 1):
                arrays = {"parameters": {"hidden/kernel": summary(-size, size)}}
                arrays["gradients"] = {"hidden/kernel": summary(-1.25e-19, -1.2e-19)}
                store.add_report(stats.Report(step=step, loss=1.0, **arrays))

    show(explosion, "model")
    assert axis(page, "kernel: parameters")["range"] == [-2, 2]
    expect(card(page, "kernel: parameters")).to_contain_text("first at step 6, by up to 1.00e+32")
    plot = chart(page, "kernel: gradients")
    labels = plot.locator(".ytick text").all()
    assert max(label.bounding_box()["width"] for label in labels) > 52  # the usual margin
    assert min(label.bounding_box()["x"] for label in labels) >= plot.bounding_box()["x"]


def test_device_memory(show, page):
    show(recorded.with_device_memory, "system")
    used = {10: 2e8, 20: 4e8, 30: 6e8}
    peak, limit = {step: 2 * size for step, size in used.items()}, dict.fromkeys(used, 8e9)
    assert lines(page, "Memory of gpu:1") == {"in use": used, "peak": peak, "limit": limit}
    assert lines(page, "Memory of gpu:0")["in use"][30] == 3e8
    expect(chart(page, "Memory of gpu:0").locator(".ytick").last).to_have_text("8GB")


def test_a_run_of_two_processes_that_measures_no_updates(show, page):
    show(recorded.two_processes, "system")
    expect(card(page, "Hardware").locator("tr", has_text="processes")).to_have_text("processes2")
    expect(card(page, "Hardware")).to_contain_text("the first process and its devices")
    expect(card(page, "Run")).to_contain_text("examples3,128")  # three epochs and a batch
    go_to(page, "communication")
    head = dict.fromkeys((10, 20, 25), 4 * (16 * 2 + 2))  # the other layer is frozen
    assert lines(page, "Message size") == {"sent": head, "dense float32": head}


def box(page, name):
    return page.locator(f'.graph [data-key="{name}"]')


def test_a_transformer_is_folded_by_block_and_can_be_searched(show, page):
    show(recorded.transformer, "model", layer="block_11/mlp/dense_1")
    expect(box(page, "block_11/mlp/dense_1")).to_be_in_viewport(ratio=0.99)
    folded = page.locator(".block[aria-expanded=false] title").all_text_contents()
    assert folded == [f"block_{n}" for n in range(11)]
    assert "…" not in page.locator(".graph").text_content()

    box(page, "block_10").press("Enter")
    box(page, "block_10/attention").click()
    expect(page.locator(".model h2").first).to_contain_text("block_10/attention")
    box(page, "block_11").click()
    expect(box(page, "block_11/mlp/dense_1")).to_have_count(0)

    page.get_by_label("Find a layer").press_sequentially("selfattention")
    expect(page.locator(".node title")).to_have_text([f"block_{n}/attention" for n in range(12)])
    page.keyboard.press("Enter")
    expect(page.locator(".model h2").first).to_contain_text("block_0/attention")
    page.get_by_label("Find a layer").clear()


def test_long_names_without_slashes_are_grouped_and_told_apart(show, page):
    parts = ("self_attention_output_layer_norm", "cross_attention_output_layer_norm")

    def flat_names(folder):
        names = [f"decoder_{n}_{part}" for n in range(3) for part in parts]
        nodes = [{"path": name, "layer": "LayerNorm", "inputs": []} for name in names]
        with open_run(folder, model={"nodes": nodes}, shapes={}):
            pass

    show(flat_names, "model")
    assert page.locator(".block title").all_text_contents() == [f"decoder_{n}" for n in range(3)]
    assert page.locator(".node text:not(.detail)").all_text_contents() == [*parts] * 3


def test_a_flax_model_is_in_its_own_order_and_the_right_layer_is_blamed(show, page, site):
    show(recorded.flax_model, "model")
    culprit = "EncoderBlock_2/MlpBlock_0/LayerNorm_0"
    expect(page.locator(".node.selected.flagged title")).to_have_text(culprit)
    names = page.locator(".graph title").all_text_contents()
    blocks = [f"EncoderBlock_{n}" for n in range(11)]
    outermost = dict.fromkeys(name.partition("/")[0] for name in names)
    assert list(outermost) == ["stem", *blocks, "Classifier", "(model)"]

    visit(
        page, site.dashboard, "model", run="flax_model", layer="EncoderBlock_0/MlpBlock_0/Dense_0"
    )
    titles = [each.get_attribute("data-key") for each in page.locator(".card:has(.hm)").all()]
    assert titles == ["kernel: parameters", "activations", "bias: parameters"]  # gradients are NaN


def test_runs_that_were_ended_from_outside(show, page, site, tmp_path):
    show(recorded.terminated)
    expect(page.locator("header .status")).to_have_text("interrupted")
    assert tile(page, "step").inner_text() == "13"
    expect(tile(page, "loss", "small")).to_have_text("batch of step 13")
    show(recorded.killed)
    expect(page.locator("header .status")).to_have_text("killed")

    with open_run(site.folder / "still-going"):
        folders = [str(site.folder / name) for name in ("killed", "still-going", "terminated")]
        assert cli.main(["report", *folders, "-o", str(tmp_path / "report.html")]) == 0
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#page=compare&sort=run")
    expect(page.locator("tbody .status")).to_have_text(["killed", "unfinished", "interrupted"])
    page.goto("about:blank")
