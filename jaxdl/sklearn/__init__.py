"""Estimators for scikit-learn, which take a frame as it is."""

from jaxdl._util import extras

extras.require("sklearn", "sklearn")

from jaxdl.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
