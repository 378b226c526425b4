import sys

from jaxdnn.cli.main import main

sys.exit(main())
