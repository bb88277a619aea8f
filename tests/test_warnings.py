"""The suite's own settings make a deprecation an error, wherever our call is blamed."""

import warnings

import pytest


def warn_from(module, category):
    warnings.warn_explicit("this is going away", category, "file.py", 1, module=module)


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
@pytest.mark.parametrize(
    "module", ["jaxdl.layers.core", "jax._src.nn.functions", "experiments.digits", __name__]
)
def test_a_deprecation_is_an_error(module, category):
    with pytest.raises(category, match="going away"):
        warn_from(module, category)
