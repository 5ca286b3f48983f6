site_name: agent_sync
theme: readthedocs
validation:
  links:
    not_found: info  # pages link to the examples; tests/test_docs.py checks every link
nav:
  - index.md
  - Core:
      - agents.md
      - cancellation.md
      - interrupting.md
      - tools.md
      - per-user.md
      - messages.md
      - providers.md
      - models.md
      - plugins.md
      - testing.md
  - Features:
      - conversations.md
      - stores.md
      - refused-items.md
      - approvals.md
      - guardrails.md
      - output.md
      - tracing.md
      - smart-agent.md
      - retrieval.md
      - memory.md
      - tool-search.md
      - mcp.md
      - workspace.md
  - Bulk work:
      - bulk.md
      - rate-limits.md
      - evals.md
  - Hosts:
      - web.md
      - django-chat.md
      - async.md
      - notebooks.md
      - command-line.md
      - celery.md
  - Evidence:
      - guarantees.md
      - performance.md
  - Help:
      - troubleshooting.md
      - migrating.md
      - reference.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
