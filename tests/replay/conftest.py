import os

import pytest

if name := os.environ.get("CANTER_TEST_MACHINE"):
    from tests.replay.machines import MACHINES

    @pytest.fixture(autouse=True)
    def machine():
        with MACHINES[name]():
            yield
