"""`agent-sync map`: a prompt for each row of a table, and the table again with the answers."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, TextIO

from agent_sync import MemoryStore, Results, RunError, RunResult, SQLiteStore
from agent_sync.cli.approvals import decide
from agent_sync.cli.options import build_agent, read_text, take_model
from agent_sync.cli.output import Exit, complain, ending, note, reserved_stdout
from agent_sync.cli.tables import Table, as_text, read_table

_FIELD = re.compile(r"\{\{(\w[\w -]*)\}\}|\{([^{}]+)\}")


def map_table(options: Namespace, resources: ExitStack) -> int:
    """Run the job. All that can be checked is checked before the first call is paid for."""
    if not options.words:
        raise ValueError("Name the file to read, as in: agent-sync map openai:gpt-5-mini tickets.csv")
    source = options.words.pop()
    model = take_model(options)
    if options.words:
        raise ValueError("map takes a model and then one file; give the prompt with --prompt.")
    name, content = (
        ("standard input", sys.stdin.buffer.read()) if source == "-" else (source, Path(source).read_bytes())
    )
    table = read_table(read_text(content, name, options.encoding), name)
    prompts = _prompts(table, options.prompt)
    added = [options.into, f"{options.into}_status", f"{options.into}_error"]
    if taken := [column for column in added if column in table.columns]:
        raise ValueError(f"{name} already has a column {taken[0]!r}; name the new one with --into.")
    out = resources.enter_context(reserved_stdout())
    agent = build_agent(model, options, resources, None)
    if options.choice:
        choices: Any = Literal[tuple(options.choice)]
        agent = agent.replace(output_type=choices)
    journal = _prepare_files(source, options)
    store = resources.enter_context(closing(SQLiteStore(journal))) if journal else MemoryStore()

    rows: list[RunResult[Any]] = []
    try:
        results = agent.map(
            prompts,
            concurrency=options.concurrency,
            journal=store,
            context_key=repr([options.mcp, options.workspace and os.path.abspath(options.workspace)]),
            max_cost=options.max_cost,
            timeout=options.timeout,
            progress=False if options.quiet else None,
        )
        rows = list(results)
        _resume_paused(results, rows, options)
    except KeyboardInterrupt as interrupt:
        if len(rows := rows or list(getattr(interrupt, "agent_result", None) or ())) == len(prompts):
            _finish(table, added, rows, options, out, journal)
        raise
    status = _finish(table, added, rows, options, out, journal)
    if status == Exit.OK and isinstance(store, SQLiteStore) and not options.journal:
        store.close()
        Path(store.path).unlink(missing_ok=True)
    return status


def _prompts(table: Table, template: str | None) -> list[str]:
    """Each row's prompt. That of a row with nothing in the prompt's columns is blank, and so is never sent."""
    if not table.rows:
        return []
    if template is None and len(table.columns) == 1:
        return [as_text(row.get(table.columns[0])) for row in table.rows]
    template = template or ""
    named = [found[2] for found in _FIELD.finditer(template) if found[2]]
    used = [field for field in named if field in table.columns]
    choices = ", ".join(f"{{{column}}}" for column in table.columns)
    if unknown := [field for field in named if field not in used and re.fullmatch(r"\w[\w -]*", field)]:
        raise ValueError(f"There is no column {unknown[0]!r}; --prompt can use {choices}.")
    if not used:
        raise ValueError(f"Give a --prompt that uses one or more of the columns {choices}.")

    def fill(row: dict[str, Any]) -> str:
        def replace(found: re.Match[str]) -> str:
            return f"{{{found[1]}}}" if found[1] else as_text(row.get(found[2])) if found[2] in used else found[0]

        return _FIELD.sub(replace, template) if any(as_text(row.get(field)).strip() for field in used) else ""

    return [fill(row) for row in table.rows]


def _prepare_files(source: str, options: Namespace) -> str | None:
    """See that the output can be written, and return the path of the journal, if there is to be one."""
    if options.output in ("-", "/dev/stdout", "/dev/fd/1"):  # opened by name, it would now be standard error
        options.output = None
    paths = [os.path.realpath(path) for path in (source, options.output, options.journal) if path and path != "-"]
    if len(set(paths)) < len(paths):
        raise ValueError("The input, --output and --journal must be different files.")
    if options.output and not Path(options.output).is_fifo():
        open(options.output, "a").close()
        if os.path.isfile(options.output) and not options.output.startswith("/dev/"):
            return str(options.journal or f"{options.output}.journal")
    return options.journal or None


def _resume_paused(results: Results[Any], rows: list[RunResult[Any]], options: Namespace) -> None:
    """Ask about the paused rows once the others are done, one at a time, for as long as somebody answers."""
    for position, chat in sorted(results.paused.items()):
        while rows[position].status == "paused":
            decisions = decide(chat.pending, options.approve, f"Row {position + 1}: ")
            if decisions is None:
                return
            try:
                rows[position] = chat.resume(decisions, timeout=options.timeout)
            except RunError as error:
                rows[position] = error.result


def _finish(
    table: Table, added: list[str], results: list[RunResult[Any]], options: Namespace, out: TextIO, journal: str | None
) -> Exit:
    """Write the table, say how the job went, and return the exit status."""
    endings = [ending(result) for result in results]
    table.columns += added
    for row, result, (status, reason) in zip(table.rows, results, endings, strict=True):
        word = "refused" if status and result.status == "completed" else result.status
        row.update(zip(added, (None if status else result.output, word, reason or None), strict=True))
    if options.output:
        with open(options.output, "w", encoding="utf-8", newline="") as file:
            table.write(file, options.output)
    else:
        table.write(out)
        out.flush()

    if not options.quiet:
        counts = Counter(row[added[1]] for row in table.rows)
        note(", ".join(f"{count:,} {word}" for word, count in counts.most_common()) or "no rows")
    problems = [(status, number, reason) for number, (status, reason) in enumerate(endings, 1) if status]
    if not problems:
        return Exit.OK
    status, number, reason = min(problems)  # a failure comes before a pause, and a pause before a cut
    complain(f"Row {number}: {reason}")
    if journal:
        note(f"Run the command again to go on from {journal}.")
    return status
