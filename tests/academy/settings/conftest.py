import textwrap
import warnings

import pytest

from canter.academy.settings import SettingsWarning, load_settings, settings_as_yaml


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a text or a file, and checks that what it resolves to reads back the same. `load.said` has the warnings."""
    monkeypatch.chdir(tmp_path)

    def run(config, **flags):
        if isinstance(config, str | bytes):
            contents = textwrap.dedent(config).lstrip("\n").encode() if isinstance(config, str) else config
            (tmp_path / "c.yaml").write_bytes(contents)
            config = "c.yaml"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SettingsWarning)
            settings = load_settings(config, **flags)
            run.said = [str(each.message) for each in caught]
            (tmp_path / "back.yaml").write_text(settings_as_yaml(settings), encoding="utf-8")
            assert load_settings("back.yaml") == settings
        return settings

    return run
