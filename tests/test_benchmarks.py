"""The benchmarks run at tiny sizes, and their checks notice rivals that do other work."""

import contextlib
import dataclasses
import functools
import json
import pkgutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdl
from experiments.benchmarks import attention, isolation, kernels, requests, sharded_memory, timing
from experiments.benchmarks.grid.cases import CASES, BatchNorm, Conv, Pool, depthwise
from experiments.benchmarks.grid.peaks import Peaks
from experiments.benchmarks.steps import __main__ as steps
from experiments.benchmarks.steps import chart, compiling, epochs, flax_peer, models, suite
from jaxdl import layers as L

pytestmark = pytest.mark.slow


def small_cnn(pool=2, epsilon=1e-5, **options):
    layers = [L.Conv2D(4, 3), L.BatchNorm(epsilon=epsilon), L.Activation("relu"), L.MaxPool2D(pool)]
    return jaxdl.Sequential([*layers, L.GlobalAvgPool(), L.Output(3)], **options)


SMALL_CNN = models.Model("small CNN", small_cnn, (4, 6, 6, 2))
# Between them they hold every kind of layer in the suite.
TINY_MODELS = [
    models.Model("cnn", models.two_conv_net, (8, 8, 8, 1)),
    models.Model("resnet", functools.partial(models.resnet, 1), (8, 8, 8, 3)),
    models.Model("mobilenet", models.mobilenet, (8, 16, 16, 3)),
    models.Model("lstms", functools.partial(models.stacked, L.LSTM, 4), (4, 5, 3)),
    models.Model("clicks", functools.partial(models.clicks, 100), (16, 4)),
    models.Model("gpt", functools.partial(models.gpt, 1, 8, 2, 11, 6), (2, 6)),
    models.Model("vit", functools.partial(models.vit, 1, 8, 2, 4), (2, 8, 8, 3)),
    models.Model("grus", functools.partial(models.stacked, L.GRU, 4), (4, 5, 3)),
    models.Model("dilated", models.dilated, (2, 20, 3)),
    models.Model("decoder", models.encoder_decoder, (2, 8, 8, 3)),
]
TINY_CASES = [
    Conv("tiny", (2, 7, 6, 4), (1, 3), 6, stride=2, dilation=2, groups=2),
    depthwise("tiny", (2, 6, 6, 3), 3),
    Pool("tiny", (2, 5, 5, 3), "max", 3, 2, padding=1),
    Pool("tiny", (2, 5, 5, 3), "avg", 3, 1, padding=1),
    BatchNorm("tiny", (2, 3, 3, 4)),
]


def rival_class(paths, name):
    if name in ("keras", "torch"):
        pytest.importorskip(name)
    rival = pkgutil.resolve_name(paths[name])
    rival.prepare("cpu")
    return rival


def first_losses(name, problem):
    try:
        rival = rival_class(suite.RIVALS, name)(problem)
    except isolation.Unavailable as reason:
        pytest.skip(f"{suite.TITLES[name]}: {reason}")
    return rival.first_steps(suite.CHECKED_STEPS)[1]


@functools.cache
def our_losses(model, dtype="float32"):
    return first_losses("jaxdl", model.problem(dtype))


def check_against_flax(problem):
    suite.check_losses({"jaxdl": our_losses(SMALL_CNN), "flax": first_losses("flax", problem)})


def test_flax_trains_the_same_model():
    check_against_flax(SMALL_CNN.problem())


@pytest.mark.parametrize("change", [{"pool": 3}, {"epsilon": 1e-2}])
def test_the_loss_check_fails_on_another_model(change):
    with pytest.raises(ValueError, match="Flax does not train the same model"):
        check_against_flax(dataclasses.replace(SMALL_CNN.problem(), net=small_cnn(**change)))


def test_the_loss_check_fails_on_another_learning_rate(monkeypatch):
    monkeypatch.setattr(flax_peer, "LEARNING_RATE", 2 * models.LEARNING_RATE)
    with pytest.raises(ValueError, match="Flax does not train the same model"):
        check_against_flax(SMALL_CNN.problem())


def test_the_loss_check_fails_on_nan():
    with pytest.raises(ValueError, match="does not train the same model"):
        suite.check_losses({"jaxdl": [2.0, 1.0], "flax": [2.0, np.nan]})


@pytest.mark.parametrize("peer", ["flax", "keras", "torch"])
@pytest.mark.parametrize("model", TINY_MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("rank_promotion")
def test_every_peer_trains_the_same_models(peer, model, dtype):
    losses = {peer: first_losses(peer, model.problem(dtype)), "jaxdl": our_losses(model, dtype)}
    suite.check_losses(losses, bfloat16=dtype == "bfloat16")


@pytest.fixture
def rank_promotion():
    """The peers' own layers rely on it."""
    with jax.numpy_rank_promotion("allow"):
        yield


def test_resnet_20_has_its_published_size():
    params = models.Model("", models.resnet, (1, 32, 32, 3)).problem().params
    assert sum(array.size for array in jax.tree.leaves(params)) == 272_474


def test_rivals_take_turns_in_alternating_order_and_fill_their_turns():
    calls = []

    def rival(name, seconds):
        return lambda count: calls.append((name, count)) or seconds

    rivals = {"quick": rival("quick", 0.01), "slow": rival("slow", 3.0)}
    turns = timing.take_turns(rivals, rounds=2, seconds_per_turn=1)
    assert calls[-4:] == [("quick", 100), ("slow", 1), ("slow", 1), ("quick", 100)]
    assert turns["slow"].tolist() == [3.0, 3.0]


def test_the_report_gives_geometric_means_and_names_skipped_peers(monkeypatch, tmp_path, capsys):
    flax_seconds = iter([1, 2, 4, 32, 1000])

    def measure(problem, peers, rounds):
        seconds = {"jaxdl": 1, "flax": next(flax_seconds)}
        timings = {name: timing.Timing(np.full(rounds, s), s) for name, s in seconds.items()}
        results = {name: suite.Result(t, [], None, None) for name, t in timings.items()}
        return results, {"torch": "torch is not installed"}

    monkeypatch.setattr(steps, "measure", measure)
    monkeypatch.setattr(steps, "MODELS", dict.fromkeys("abcde", SMALL_CNN))
    steps.main(["--peers", "flax,torch", "--json", str(tmp_path / "run.json")])
    printed = capsys.readouterr().out
    assert "| (a) to (d), geometric mean | 4.00x | skipped |" in printed
    assert "PyTorch was skipped: torch is not installed." in printed
    (panel,) = chart.draw([json.loads((tmp_path / "run.json").read_text())]).axes
    assert [bar.get_x() + bar.get_width() for bar in panel.patches] == [1, 2, 4, 32, 1000]


def test_compile_time_is_a_new_workers_first_step_less_a_usual_one(monkeypatch, capsys):
    def worker(first):
        answers = {"first_steps": (first, []), "seconds": 1}
        return types.SimpleNamespace(build=lambda _: None, call=lambda name, _: answers[name])

    pairs = ({"jaxdl": worker(ours), "flax": worker(3)} for ours in (4, 9, 2))
    monkeypatch.setattr(compiling, "workers", lambda _: contextlib.nullcontext((next(pairs), {})))
    monkeypatch.setattr(compiling, "MODELS", {"a": SMALL_CNN})
    compiling.main(["--rounds", "3"])
    assert "3000 ms (2000 to 5500) | 2000 ms (2000 to 2000) | 1.50x" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (steps.main, ["--models", "a,z"], "'z' is not one of a,b,c,d,e,f,g,h"),
        (steps.main, ["--rounds", "0"], "must be at least 1"),
        (steps.main, ["--json", "missing/run.json"], "not a file in a folder that exists"),
        (kernels.main, ["--only", "fourier"], "no kernel's name holds 'fourier'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(main, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_suite_runs_in_processes_of_its_own():
    results, skipped = suite.measure(SMALL_CNN.problem(), ["flax"], rounds=2)
    assert (list(results), skipped) == (["jaxdl", "flax"], {})
    for result in results.values():
        assert result.losses == pytest.approx(our_losses(SMALL_CNN), rel=1e-4)
        assert len(result.timing.rounds) == 2
        assert result.planned_bytes > 4 * np.prod(SMALL_CNN.shape)


def test_a_peer_that_is_not_installed_is_skipped(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    monkeypatch.syspath_prepend(tmp_path)
    with isolation.workers({"torch": suite.RIVALS["torch"]}) as (started, skipped):
        assert (started, skipped) == ({}, {"torch": "torch is not installed"})


def test_the_models_and_shapes_load_no_peer():
    code = (
        "import sys, experiments.benchmarks.steps.rival, experiments.benchmarks.grid.cases;"
        "assert not {'torch', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def kernel_results(case, *names):
    return {name: rival_class(kernels.RIVALS, name)(case, "float32").results() for name in names}


@pytest.mark.parametrize("peer", ["stock", "torch"])
@pytest.mark.parametrize("case", TINY_CASES, ids=lambda case: case.operation)
def test_the_kernels_rivals_agree(case, peer):
    kernels.check_results(case, kernel_results(case, peer, "jaxdl"), "float32")


def test_the_kernel_check_fails_on_a_gradient_that_is_a_little_off():
    results = kernel_results(TINY_CASES[0], "jaxdl", "stock")
    results["stock"][-1] = results["stock"][-1] * 1.001
    with pytest.raises(ValueError, match="the results of jaxdl and stock differ"):
        kernels.check_results(TINY_CASES[0], results, "float32")


def test_the_grid_is_wide_and_its_cases_are_small():
    assert len({case.name for case in CASES}) == len(CASES) >= 30
    assert max(case.flops for case in CASES) <= 3 * 2e9


def test_the_share_is_of_the_peak_that_limits_the_work():
    case = Conv("tiny", (1, 4, 4, 2), 3, 5, padding=0)
    assert case.flops == 3 * 2 * (2 * 2 * 5) * (3 * 3 * 2)
    assert case.values_moved == 2 * (32 + 90 + 20)
    peaks = Peaks(flops=100, bytes=10)
    assert peaks.share(100, 5, seconds=4) == (0.25, "FLOPs")
    assert peaks.share(100, 20, seconds=4) == (0.5, "bandwidth")


@pytest.mark.parametrize("rival", [epochs.Fit, epochs.BareLoop, epochs.KerasFit])
@pytest.mark.usefixtures("rank_promotion")
def test_each_way_to_train_reports_every_epoch(rival):
    if rival is epochs.KerasFit:
        pytest.importorskip("keras")
    rival.prepare("cpu")
    ends = []
    rival(models.Model("MLP", models.mlp, (256, 3)).problem()).train(2, lambda *_: ends.append(1))
    assert len(ends) == 2


@pytest.mark.parametrize("peer", ["stock", "formula", "torch"])
@pytest.mark.parametrize("causal", [True, False])
def test_attentions_rivals_agree(peer, causal):
    case = attention.Attention("", (2, 12, 3, 4), causal)
    rivals = {name: rival_class(attention.RIVALS, name) for name in (peer, "jaxdl")}
    results = {name: rival(case, "float32").results() for name, rival in rivals.items()}
    kernels.check_results(case, results, "float32")


def test_the_whole_head_is_the_chunked_one_with_more_memory():
    case = attention.Head("", (4, 1024, 8), 8192)
    kernels.check_results(case, kernel_results(case, "stock", "jaxdl"), "float32")
    chunked, whole = (
        attention.compiled(case, f, "float32").memory_analysis().temp_size_in_bytes
        for f in (case.ours, case.stock)
    )
    assert chunked < 4 * 4 * 1024 * 8192 <= whole  # the logits' bytes


def test_requests_are_timed(tmp_path):
    assert requests.timings(100)[0] == requests.wide_file(100, tmp_path)[0] == "100"


def test_sharded_memory_counts_one_devices_share(capsys):
    found = sharded_memory.measure(blocks=1, width=128, vocabulary=256, tokens=4)
    params = int(capsys.readouterr().out.split()[0].replace(",", ""))
    assert found["AllReduce()"][0] == pytest.approx(3 * 4 * params, rel=0.01)  # with two moments
    for name in ("Sharded()", "Sharded(mesh, rules)"):
        assert found[name][0] == pytest.approx(3 * 4 * params / jax.device_count(), rel=0.05)
