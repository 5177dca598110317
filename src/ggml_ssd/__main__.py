"""`python -m ggml_ssd`."""

import sys

from ggml_ssd.cli import main

sys.exit(main())
