"""Taking a trained model elsewhere."""


class Shareable:
    """The model's methods for that."""
