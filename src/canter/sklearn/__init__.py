"""scikit-learn estimators: its two MLP classes, and two that wrap any network."""

from canter.extras import require

require("sklearn", "sklearn")

from canter.sklearn.mlp import MLPClassifier, MLPRegressor  # noqa: E402
from canter.sklearn.wrappers import NetworkClassifier, NetworkRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor", "NetworkClassifier", "NetworkRegressor"]
