import os
import sys

# `python -m` puts the current folder first, where a file such as profile.py would hide one of Python's own modules.
sys.path[:] = [folder for folder in sys.path if folder != os.getcwd()]

from torchconform.cli.main import main  # noqa: E402

sys.exit(main())
