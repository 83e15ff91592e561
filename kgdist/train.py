"""What `deepspeed kgdist/train.py` runs: the same command as `kgdist train`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a script, Python puts kgdist/ on the path, where its parent belongs.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)

    from kgdist.cli.main import main

    main(["train", *sys.argv[1:]])
