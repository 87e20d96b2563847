"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    """LLVM's names for a platform, a processor, and its features (as in "+avx2,-avx512f")."""

    triple: str
    cpu: str = ""
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def calling_convention(self) -> str:
        """For calls to and from the rest of the process."""
        return "win64cc" if self.is_windows and self.is_x86 else "ccc"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def can_round(self) -> bool:
        return self.is_arm or self.has("sse4.1")

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16

    def lanes(self, dtype: torch.dtype = torch.float32) -> int:
        """How many numbers one vector register holds."""
        return (64 if self.has("avx512f") else 32 if self.has("avx") else 16) // dtype.itemsize
