import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

import canter as package

MANUAL = Path(__file__).parents[2] / "docs" / "command-line.md"


def test_help_and_slips_do_not_wait_for_heavy_imports(tmp_path):
    script = (
        "import sys; from canter.cli import main\n"
        "print([main(line.split()) for line in ('--help', 'train -h', 'trian', 'train ppp X', 'eval nowhere')])\n"
        "print(sorted({'torch', 'gymnasium', 'matplotlib', 'pandas'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["[0, 0, 2, 1, 1]", "[]"]


def test_lazy_names_behave_as_attributes():
    assert set(package.__all__) <= set(dir(package))
    assert package.PPO is package.ppo.PPO
    assert package.common.vec_env.DummyVecEnv.__name__ == "DummyVecEnv"
    with pytest.raises(AttributeError, match="PP0"):
        _ = package.PP0
    assert not hasattr(package.common, "nothing")


def test_no_arguments_show_the_commands(canter):
    assert {"train", "eval", "play", "plot", "info"} <= set(canter("").out.split())
    assert canter("--version").out == f"canter {package.__version__}\n"


def test_info_shows_replay_the_cache_and_missing_extras(canter, monkeypatch, tmp_path, no_plotting):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    (tmp_path / "program.bin").write_bytes(bytes(2_000_000))
    facts = dict(re.split(r"  +", line.strip(), maxsplit=1) for line in canter("info").out.splitlines())
    assert facts["canter"] == package.__version__
    assert facts["replay"].startswith("works")
    assert re.match(r"(128|256|512) bits", facts["vectors"])
    assert re.fullmatch(re.escape(str(tmp_path)) + r" \(\d programs?, 2.0 MB\)", facts["cache"])
    assert "pip install '.[plot" in facts["extras"]
    declared = set(importlib.metadata.metadata("canter").get_all("Provides-Extra"))
    assert declared - {"dev", "docs"} <= set(re.findall(r"\w+", facts["extras"]))


def test_info_says_why_replay_does_not_work(canter, monkeypatch):
    monkeypatch.setattr("canter.replay.step._compiler_problem", lambda: "llvmlite is broken")
    assert re.search(r"replay +does not work.*llvmlite is broken", canter("info").out)


def test_the_manuals_commands_run(canter):
    blocks = re.findall(r"```bash\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    small = "--steps 512 --set n_steps=32 --set backend=eager --eval-episodes 1"
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        shorter = re.sub(r"--steps \S+", small, line.removeprefix("canter ").partition(" #")[0])
        result = canter(shorter + (" --max-steps 10" if shorter.startswith("play") else ""))
        assert (result.status, result.err) == (0, ""), line
    assert all(Path(name).stat().st_size for name in ("agent.mp4", "both.png", "runs/first/learning-curve.png"))
