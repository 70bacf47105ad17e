"""Deep & Cross Network and xDeepFM as scikit-learn estimators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skctr._estimators.dcn import DCNClassifier, DCNRegressor
    from skctr._estimators.xdeepfm import XDeepFMClassifier, XDeepFMRegressor
    from skctr.preprocessing import make_column_encoder

__version__ = "0.2.0"
__all__ = [
    "DCNClassifier",
    "DCNRegressor",
    "XDeepFMClassifier",
    "XDeepFMRegressor",
    "make_column_encoder",
]

# Imports are lazy, so that skctr.metrics and skctr.datasets can be used without importing torch.
_MODULE_BY_ATTRIBUTE = {
    "DCNClassifier": "_estimators.dcn",
    "DCNRegressor": "_estimators.dcn",
    "XDeepFMClassifier": "_estimators.xdeepfm",
    "XDeepFMRegressor": "_estimators.xdeepfm",
    "make_column_encoder": "preprocessing",
}
_SUBMODULES = ("datasets", "export", "inspection", "metrics", "nn", "preprocessing", "ranking")


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_ATTRIBUTE:
        return getattr(import_module(f"skctr.{_MODULE_BY_ATTRIBUTE[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"skctr.{name}")
    raise AttributeError(f"module 'skctr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])
