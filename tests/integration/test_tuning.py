"""From a pretrained model, through a killed run of LoRA on a mesh, to a model in ONNX."""

import dataclasses

import jax
import pytest

import jaxdl
from tests.helpers import assert_close, assert_identical
from tests.integration import tuning
from tests.integration.killing import measured, run_until_killed
from tests.pretrained import checkpoints
from tests.storage.onnx import running


@pytest.mark.slow
def test_killed_resumed_merged_saved_and_exported(tmp_path, capsys):
    checkpoint = checkpoints.write(tmp_path / "gpt2")
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"

    run_until_killed(tuning, checkpoint, broken)
    model, resumed = tuning.tune(checkpoint, broken)
    assert f"Resuming from step {tuning.SAVE_EVERY} " in capsys.readouterr().out
    _, expected = tuning.tune(checkpoint, unbroken)
    assert_identical(*((r.params, r.opt_state, r.history.steps) for r in (resumed, expected)))
    assert measured(broken) == measured(unbroken)
    assert len(measured(broken)) == tuning.STEPS // tuning.REPORT_EVERY

    for (path, before), after in zip(
        jax.tree.leaves_with_path(model.params), jax.tree.leaves(resumed.params), strict=True
    ):
        has_moved = (jax.device_get(before) != jax.device_get(after)).any()
        assert has_moved == ("lora" in jax.tree_util.keystr(path))

    tuned = dataclasses.replace(model, params=resumed.params)
    merged = tuned.merge_lora()
    jaxdl.save(tmp_path / "model", merged.net, merged.params, merged.state)
    loaded, original = jaxdl.load(tmp_path / "model"), jaxdl.from_pretrained(checkpoint)
    assert loaded.net == original.net
    before, after = (
        jaxdl.evaluate(m.net, m.params, m.state, tuning.DATA)["loss"] for m in (original, loaded)
    )
    assert after < 0.9 * before

    ids, real, file = tuning.DATA.features, tuning.REAL, tmp_path / "model.onnx"
    predicted = tuned.predict(ids, masks=real)
    assert_close(loaded.predict(ids, masks=real), predicted)
    for m in (loaded, merged, tuned):
        jaxdl.export_onnx(file, m.net, m.params, m.state, ids[:1], masks=real[:1])
        assert_close(running.run(running.session(file), m.net, ids, real), predicted)
