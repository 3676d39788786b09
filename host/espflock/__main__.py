import sys

from espflock.cli import main

sys.exit(main())
