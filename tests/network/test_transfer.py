import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxdl
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal
from tests.network.test_graph import KEY, X, siamese, two_heads

NET = jaxdl.Sequential(
    [jaxdl.Sequential([L.Dense(3), L.BatchNorm(), L.Dense(4)], name="trunk"), L.Output(2)]
)
OLD = jax.tree.map(lambda a: 1 + abs(normal(*a.shape)), NET.init(KEY, X))


@pytest.mark.parametrize("node", ["trunk", "trunk/batch_norm_0"])
def test_cutting_keeps_paths_and_drops_the_rest(node):
    cut = NET.cut(node)
    assert_close(cut.apply(*OLD, X)[0], NET.forward(*OLD, X).activations[node])
    kept = {path.rpartition("/")[0] for path in paths.flatten(cut.init(KEY, X)[0])}
    assert kept == {"trunk/dense_0", "trunk/batch_norm_0", *["trunk/dense_1"] * (node == "trunk")}
    with pytest.raises(ValueError, match="Did you mean 'trunk'"):
        NET.cut("trunks")


def test_cutting_drops_inputs_that_are_no_longer_read():
    nodes = {"a": (L.Dense(2), "x"), "b": (L.Dense(2), "y"), "both": (L.Merge(), "a", "b")}
    assert jaxdl.Graph(["x", "y"], nodes, ["both"]).cut("b").inputs == ("y",)
    with pytest.raises(ValueError, match="Cut at 'left' instead"):
        siamese().cut("right")
    with pytest.raises(ValueError, match="one output"):
        two_heads().extend(L.Dense(1))


def test_a_new_head_on_a_frozen_trunk():
    new = NET.cut("trunk").freeze("*").extend(L.Dense(3), L.Output(5, name="head"))
    assert list(new.nodes) == ["trunk", "dense_0", "head"]
    assert new.frozen_paths == ("trunk/dense_0", "trunk/batch_norm_0", "trunk/dense_1")
    fresh = new.init(KEY, X)
    params, state = jaxdl.load_weights(
        new, *fresh, OLD, allow_missing=["dense_0", "head"], allow_extra="output_0"
    )
    assert_identical(
        (params["trunk"], state, params["head"]), (OLD[0]["trunk"], OLD[1], fresh[0]["head"])
    )


def test_safetensors_with_renaming(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    flat = paths.flatten(OLD[0]) | paths.flatten(OLD[1])
    save_file(
        {f"model.{p.replace('/', '.').replace('kernel', 'W')}": a for p, a in flat.items()},
        tmp_path / "w",
    )
    found = jaxdl.load_weights(
        NET, *NET.init(KEY, X), "~/w", rename={r"^model\.": "", "W$": "kernel"}
    )
    assert_identical(found, OLD)


def test_every_misfit_is_listed():
    flat = paths.flatten(OLD[0]) | {
        "trunk/batch_norm_0/men": np.ones(3),
        "trunk/batch_norm_0/var": np.ones(4),
    }
    with pytest.raises(ValueError, match="in 3 place") as caught:
        jaxdl.load_weights(NET, *OLD, flat)
    assert caught.match("'trunk/batch_norm_0/mean' is missing")
    assert caught.match("men' is extra. Did you mean 'trunk/batch_norm_0/mean'")
    assert caught.match(r"var' has shape \(4,\), expected \(3,\)")
    with pytest.raises(ValueError, match="Both .* would be loaded into 'x'"):
        jaxdl.load_weights(NET, *OLD, flat, rename=lambda name: "x")
    with pytest.raises(ValueError, match="'haed' matches no weight"):
        jaxdl.load_weights(NET, *OLD, OLD, allow_missing="haed")


@pytest.mark.slow
def test_from_torch_gives_torchs_outputs_and_gradients():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    pairs = [
        (nn.Conv2d(3, 3, 3, padding=1), L.Conv2D(3, 3)),
        (nn.BatchNorm2d(3), L.BatchNorm()),
        (nn.PReLU(3), L.PReLU()),
        (nn.ConvTranspose2d(3, 3, 3, 2, 1), L.Conv2DTranspose(3, 3, stride=2, padding=1)),
        (nn.Upsample(scale_factor=2, mode="bilinear"), L.Upsampling2D(2, method="bilinear")),
        (nn.GroupNorm(1, 3), L.GroupNorm(1)),
        (nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()), L.GlobalMaxPool()),
        (nn.Linear(3, 3), L.Dense(3)),
    ]
    model = nn.Sequential(*(module for module, _ in pairs)).eval()
    for tensor in model.state_dict().values():
        tensor += torch.as_tensor(abs(normal(*tensor.shape)) / 4).to(tensor.dtype)
    nodes = {str(n): (layer, str(n - 1)) for n, (_, layer) in enumerate(pairs)}
    net, x = jaxdl.Graph(["-1"], nodes, [str(len(pairs) - 1)]), normal(2, 4, 4, 3)
    variables = jaxdl.load_weights(net, *net.init(KEY, x), model.state_dict(), from_torch=True)
    given = torch.tensor(x, requires_grad=True)
    out = model(given.permute(0, 3, 1, 2))
    out.sum().backward()
    ours, pull_back = jax.vjp(lambda x: net.apply(*variables, x)[0], x)
    assert_close((ours, *pull_back(np.ones_like(ours))), (out.detach().numpy(), given.grad.numpy()))


def test_shared_weights_stay_frozen_when_the_node_that_froze_them_is_cut_off():
    assert siamese().freeze("right").cut("left").frozen_paths == (
        "left/dense_0",
        "left/batch_norm_0",
    )
