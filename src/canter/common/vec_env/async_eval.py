"""Worker processes for ARS."""

from canter.ars.async_eval import AsyncEval

__all__ = ["AsyncEval"]
