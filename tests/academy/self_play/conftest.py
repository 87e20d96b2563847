from tests.academy.training.mocks import taped

__all__ = ["taped"]
