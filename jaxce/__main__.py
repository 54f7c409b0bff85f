"""`python -m jaxce`."""

import sys

from jaxce._cli import main

sys.exit(main())
