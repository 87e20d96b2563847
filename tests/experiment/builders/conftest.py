import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder_and_eager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANTER_BACKEND", "eager")  # these runs are over before a program would be compiled
