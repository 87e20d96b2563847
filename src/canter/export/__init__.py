"""Taking a trained model elsewhere: as an ONNX or .pt2 file, or to the Hugging Face Hub."""

from canter.export.errors import ExportError

__all__ = ["ExportError"]
