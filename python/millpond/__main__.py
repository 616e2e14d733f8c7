import sys

from millpond._cli import main

sys.exit(main())
