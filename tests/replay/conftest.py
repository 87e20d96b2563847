import os

import pytest

if name := os.environ.get("CANTER_TEST_MACHINE"):
    from tests.replay.machines import MACHINES

    @pytest.fixture(autouse=True)
    def machine(request):
        if name.startswith("fenced") and any(word in request.node.name for word in ("cache", "memory_is_reused")):
            pytest.skip("buffers that are fenced apart are neither reused nor cached")
        with MACHINES[name]():
            yield
