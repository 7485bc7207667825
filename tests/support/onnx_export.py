"""Import skl2onnx 1.20, which refers to two classes that scikit-learn 1.10 has removed."""

from unittest import mock

_REMOVED_CLASS_NAMES = ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor")
with mock.patch.multiple(
    "sklearn.linear_model",
    create=True,
    **{name: type(name, (), {}) for name in _REMOVED_CLASS_NAMES},
):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

__all__ = ["FloatTensorType", "StringTensorType", "to_onnx"]
