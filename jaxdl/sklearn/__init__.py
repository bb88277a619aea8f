"""Estimators for scikit-learn, which take a frame as it is."""

from jaxdl._util.extras import require

require("sklearn", "sklearn")

from jaxdl.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
