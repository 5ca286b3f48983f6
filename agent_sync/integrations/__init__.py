"""Web frameworks, notebooks, queues and databases. Each module imports its own framework."""
