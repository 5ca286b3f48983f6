"""What Stop does in each phase of a call, for us and our peers: `python -m tests.benchmarks.stopping`. Needs Linux.

Method
- Each way to stop runs in a fresh process. For every trial a new loopback server, in this process, holds the call in
  one phase. At a random moment 150 to 250 ms into it, another thread of the client asks for the stop. Both processes
  read the same monotonic clock. No trial is discarded as a warm-up.
- "Close" is when the server sees the connection end. A server sees nothing of a pending connect, so there it is when
  the client has closed its socket, by polling /proc: an upper bound. A backoff has no connection, so there we look
  for another request after a 429 with `Retry-After: 1`.
- "Control" is when the call that the caller was blocked in, or awaiting, has returned or raised.
- "Text kept" means that what the caller had been shown is in the history that the SDK offers for the next turn. Any
  caller can also collect the deltas itself, and the bare openai client has no history.
- The upload is 16 MB, read at about 3 MB a second, so a client that closes politely is seen only once its kernel has
  sent what was queued. A dripping body has a delta every 20 ms.
- Peers use their own way to stop (see ways.py), and cancelling the task where they also have an asyncio interface. The
  event loop keeps running afterwards. We wait two seconds; a phase ends at the first trial that takes longer.
"""

import argparse
import sys
from statistics import median

from tests.benchmarks.clients import OURS
from tests.benchmarks.processes import ChildError, allow_many_sockets
from tests.benchmarks.report import heading, line, number, setting
from tests.benchmarks.stopping.caller import PATIENCE
from tests.benchmarks.stopping.phases import PHASES
from tests.benchmarks.stopping.trials import try_phases
from tests.benchmarks.stopping.ways import FLAG, TOKEN, WAYS


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.stopping", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--clients", nargs="+", choices=WAYS, default=list(WAYS))
    add("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    add("--trials", type=int, default=20, help="of ours in each phase (default: 20)")
    add("--peer-trials", type=int, default=3, help="of each peer's (default: 3)")
    options = parser.parse_args()
    if min(options.trials, options.peer_trials) < 1:
        parser.error("each phase needs at least one trial")
    return options


def milliseconds(times, *summaries):
    if None in times:
        return f"over {PATIENCE} s"
    return " / ".join(number(summary(times) * 1000) for summary in summaries)


def close(phase, trials, *summaries):
    if PHASES[phase].has_connection:
        return milliseconds([trial.close for trial in trials], *summaries)
    return "asks again" if any(trial.retried for trial in trials) else "no retry"


def control(phase, trials, *summaries):
    return milliseconds([trial.control for trial in trials], *summaries)


def kept(phase, trials):
    if any(trial.control is None for trial in trials):
        return "did not stop"
    count = sum(trial.kept for trial in trials)
    return "yes" if count == len(trials) else f"{count} of {len(trials)}" if count else "no"


def raised(results):
    return ", ".join(sorted({trial.raised for trials in results.values() for trial in trials if trial.raised}))


def print_ours(token, flag):
    print("From the stop, in ms: median / worst.\n")
    print(heading("Phase", "Token: close", "Token: control", "Polled flag: close", "Polled flag: control"))
    for phase in token:
        print(
            line(phase, *(cell(phase, way[phase], median, max) for way in (token, flag) for cell in (close, control)))
        )


def print_comparison(results, phases):
    for title, cell in (("the server sees the close", close), ("the caller has control", control)):
        print(f"\nFrom the stop until {title}, median in ms.\n\n{heading('Client', 'Way', *phases)}")
        for way, trials in results.items():
            print(line(*way, *(cell(phase, trials[phase], median) for phase in phases)))
    with_text = [phase for phase in phases if PHASES[phase].has_text]
    print(f"\nWhat is left.\n\n{heading('Client', 'Way', *(f'Text kept: {p}' for p in with_text), 'Raises')}")
    for way, trials in results.items():
        print(line(*way, *(kept(phase, trials[phase]) for phase in with_text), raised(trials)))


def main():
    options = parse_arguments()
    allow_many_sockets()
    print(setting(options.clients), flush=True)
    results, failure = {}, None
    for client in options.clients:
        count = options.trials if client == OURS else options.peer_trials
        for way in WAYS[client]:
            try:
                results[client, way] = try_phases(client, way, options.phases, count)
            except ChildError as error:
                print(f"{client} with {way} failed: {error}.", file=sys.stderr)
                failure = "Some clients failed."
    if (OURS, TOKEN) in results and (OURS, FLAG) in results:
        print_ours(results[OURS, TOKEN], results[OURS, FLAG])
    print_comparison(results, options.phases)
    return failure


if __name__ == "__main__":
    sys.exit(main())
