"""A stand-in for a Unity player (docs/unity.md). It imports nothing of canter's, and its codec is Google's."""

import json
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def make_build(folder, scene, **options):
    """Writes `<scene>.x86_64`, which plays that scene of `scenes.py` with these options, and returns its path."""
    path = Path(folder) / f"{scene}.x86_64"
    command = shlex.join([sys.executable, "-m", "tests.stand_in", scene, json.dumps(options)])
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {command} "$@"\n')
    path.chmod(0o755)
    return path
