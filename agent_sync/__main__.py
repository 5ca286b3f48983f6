"""`python -m agent_sync`."""

from agent_sync.cli import main

raise SystemExit(main())
