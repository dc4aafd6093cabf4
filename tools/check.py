"""Runs ``mmext_omni.cli.check``, whether or not the package is installed."""

import sys
from pathlib import Path

if __name__ == '__main__':
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmext_omni.cli.check import main

    main()
