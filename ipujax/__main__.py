"""`python -m ipujax` is the `ipujax` command."""

from ipujax.cli import main

raise SystemExit(main())
