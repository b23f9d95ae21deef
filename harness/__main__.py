import sys

from torchconform.cli import main

sys.exit(main())
