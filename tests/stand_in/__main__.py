import itertools
import json
import os
import sys

from tests.stand_in.player import play
from tests.stand_in.scenes import SCENES

name, options, *arguments = sys.argv[1:]
flags = dict(itertools.pairwise(arguments))
with open(flags.get("-logFile", os.devnull), "w", buffering=1) as log:
    scene = SCENES[name](**json.loads(options))
    scene.note = lambda kind, value: print(json.dumps([kind, value]), file=log)
    scene.note("pid", os.getpid())
    scene.note("arguments", arguments)
    play(scene, int(flags["--mlagents-port"]))
