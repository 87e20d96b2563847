"""What goes wrong when a model is exported."""


class ExportError(ValueError):
    """The model cannot be exported as asked, or the export does not act as the model does. No file has changed."""
