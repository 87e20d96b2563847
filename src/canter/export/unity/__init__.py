"""The ONNX file that a Unity ML-Agents behavior runs."""

from canter.export.unity.exporting import export_unity

__all__ = ["export_unity"]
